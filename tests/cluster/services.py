"""Real servers on loopback: S3 behind a fault-injecting proxy, a Ray cluster, and MLflow."""

import contextlib
import http.client
import http.server
import os
import secrets
import socket
import sys
import tempfile
import threading
import time
import urllib.parse
from dataclasses import dataclass
from pathlib import Path

import psutil

BIN_DIRECTORY = Path(sys.executable).parent

CONFLICTING_AWS_PREFIXES = "AWS_PROFILE", "AWS_ENDPOINT", "AWS_SESSION"
"""The developer's own variables, which would override those of the test server."""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout_seconds=300):
    """Poll `condition` and return its first true value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition is still false after {timeout_seconds} seconds."
        time.sleep(0.05)
    return result


def is_responding(port, path):
    with (
        contextlib.suppress(OSError),
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection,
    ):
        connection.request("GET", path)
        return connection.getresponse().status == 200


def list_process_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def find_processes_by_title(title, *ancestors):
    """Return the processes in the trees of `ancestors` whose command line contains `title`."""
    matches = []
    for ancestor in ancestors:
        for process in list_process_tree(ancestor):
            with contextlib.suppress(psutil.Error):
                if title in " ".join(process.cmdline()):
                    matches.append(process)
    return matches


class Server:
    """A process that can be started, killed and started again. Its output is appended to `log_path`."""

    def __init__(self, command, log_path, variables):
        self.log_path = log_path
        self._command = list(map(str, command))
        self._variables = variables

    def start(self):
        with self.log_path.open("a") as log:
            self.process = psutil.Popen(
                self._command, stdout=log, stderr=log, env=os.environ | self._variables
            )

    def kill_processes(self):
        for process in list_process_tree(self.process):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


@dataclass
class Request:
    method: str
    key: str
    port: int
    """The client's TCP port."""
    status: int | None = None


class FaultProxy(http.server.ThreadingHTTPServer):
    """An HTTP proxy that records completed `requests`.

    It calls `fault(request)` halfway through each request's body. That function may block, and returns None
    to continue, 503 to respond with that status, or "drop" to close the connection.
    """

    request_queue_size = 128

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.upstream_port = upstream_port
        self.requests = []
        self.fault = None

    def handle_error(self, *_):
        """Ignore connection errors, because the tests kill clients."""


class _ProxyHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward_request(self):
        key = urllib.parse.unquote(self.path.partition("?")[0])
        request = Request(self.command, key, self.client_address[1])
        size = int(self.headers["Content-Length"] or 0)
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        ) as upstream:
            upstream.request(self.command, self.path, self.rfile.read(size // 2) or None, dict(self.headers))
            inject_fault = self.server.fault
            fault = inject_fault(request) if inject_fault else None
            if fault:
                self.close_connection = True
                if fault == 503:
                    self.send_error(fault)
                return
            upstream.send(self.rfile.read(size - size // 2))
            response = upstream.getresponse()
            request.status = response.status
            body = response.read()
        self.server.requests.append(request)
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        if "Content-Length" not in response.headers:
            self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request

    def log_message(self, *_):
        pass


class S3Service:
    """MinIO behind a `FaultProxy`. After `start`, `variables` point an S3 client at the proxy."""

    def __init__(self, program, directory):
        self._program = program
        self._directory = directory
        self.secret = secrets.token_hex(16)

    def start(self):
        port = find_free_port()
        command = [self._program, "server", self._directory / "data", "--address", f"127.0.0.1:{port}"]
        variables = {
            "MINIO_ROOT_USER": "tester",
            "MINIO_ROOT_PASSWORD": self.secret,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "HOME": str(self._directory),
        }
        self.server = Server(command, self._directory / "log", variables)
        self.server.start()
        wait_until(lambda: is_responding(port, "/minio/health/cluster"))
        self.proxy = FaultProxy(port)
        threading.Thread(target=self.proxy.serve_forever, daemon=True).start()
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.proxy.server_port}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }


class MlflowServer(Server):
    def __init__(self, directory, artifacts):
        self.port = find_free_port()
        self.uri = f"http://127.0.0.1:{self.port}"
        command = [
            BIN_DIRECTORY / "mlflow",
            "server",
            "--host=127.0.0.1",
            f"--port={self.port}",
            "--workers=1",
        ]
        stores = [
            f"--backend-store-uri=sqlite:///{directory}/mlflow.db",
            f"--default-artifact-root={artifacts}",
        ]
        variables = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        super().__init__([*command, *stores, "--no-serve-artifacts"], directory / "log", variables)

    def start(self):
        super().start()
        wait_until(lambda: is_responding(self.port, "/health"))


WORKER_NODE_PROGRAM = """
import sys, time
from ray._private.node import Node
from ray._private.parameter import RayParams
sizes = dict(num_cpus=1, num_gpus=0, object_store_memory=2**28, min_worker_port=0, max_worker_port=0)
addresses = dict(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", temp_dir=sys.argv[2])
node = Node(RayParams(**addresses, **sizes), head=False)
print("Ray runtime started", flush=True)
time.sleep(86400)
"""
"""Adds a node as `ray.cluster_utils` does. `ray start` would listen on every interface to join a cluster."""


class Cluster:
    """Ray nodes with one CPU each. Each has its own home directory, and so its own download cache."""

    def __init__(self, directory):
        self.directory = directory
        self.token = secrets.token_hex(32)
        self.nodes = []

    def start(self):
        """Start a head with a dashboard at `url`, and one worker node."""
        dashboard_port = find_free_port()
        self.url = f"http://127.0.0.1:{dashboard_port}"
        self.start_head(
            "--num-gpus=0",
            f"--dashboard-port={dashboard_port}",
            f"--ray-client-server-port={find_free_port()}",
        )
        self.worker_node = self._start_node(
            "worker", sys.executable, "-c", WORKER_NODE_PROGRAM, self.address, self.directory / "tmp"
        )

    def start_head(self, *options, wrapper=()):
        """Run `ray start --head` with `options`, as arguments of the command `wrapper` if there is one."""
        port = find_free_port()
        self.address = f"127.0.0.1:{port}"
        self.head = self._start_node(
            "head",
            *wrapper,
            BIN_DIRECTORY / "ray",
            "start",
            "--head",
            "--block",
            f"--temp-dir={self.directory}/ray",
            "--node-ip-address=127.0.0.1",
            f"--port={port}",
            "--num-cpus=1",
            f"--object-store-memory={2**28}",
            "--dashboard-agent-listen-port=0",
            "--min-worker-port=0",
            "--max-worker-port=0",
            *options,
        )

    def get_driver_environment(self):
        """Return the environment of a driver that joins this cluster."""
        return os.environ | {
            "RAY_ADDRESS": self.address,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
        }

    def _start_node(self, name, *command):
        home = self.directory / name
        home.mkdir()
        # Without this file, Ray queries cloud metadata services.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "HOME": str(home),
            "PROSPECT_SCRATCH": str(home / "scratch"),
            "PATH": f"{BIN_DIRECTORY}:{os.environ['PATH']}",
            "GLOO_SOCKET_IFNAME": "lo",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "60",
        }
        node = Server(command, home / "log", variables)
        node.start()
        self.nodes.append(node)
        self._wait_for_node(node)
        return node

    def restart_node(self):
        """Kill the worker node if it is running, and start it again."""
        self.worker_node.kill_processes()
        self.worker_node.log_path.unlink()
        self.worker_node.start()
        self._wait_for_node(self.worker_node)

    def _wait_for_node(self, node):
        wait_until(
            lambda: "Ray runtime started" in node.log_path.read_text() or node.process.poll() is not None
        )
        assert node.process.poll() is None, node.log_path.read_text()

    def find_processes(self, title, *nodes):
        """Return the processes with `title` on `nodes`, by default on all nodes."""
        return find_processes_by_title(title, *(node.process for node in nodes or self.nodes))

    def find_sender(self, request):
        """Return the Ray worker process that sent `request` to S3, or None if no worker did."""
        for process in self.find_processes("ray::"):
            with contextlib.suppress(psutil.NoSuchProcess):
                if any(connection.laddr.port == request.port for connection in process.net_connections()):
                    return process
        return None


@contextlib.contextmanager
def create_cluster():
    """Yield a `Cluster` without nodes, and kill at the end whichever nodes were started."""
    # Ray's Unix sockets need a shorter path than pytest's temporary directories have.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        cluster = Cluster(Path(directory))
        try:
            yield cluster
        finally:
            for node in cluster.nodes:
                node.kill_processes()
