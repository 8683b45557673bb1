"""Unencrypted hosts, stalled connections and responses of a newer server. All sockets are on loopback."""

import contextlib
import errno
import http.client
import json
import select
import socket
import time
from urllib.parse import urlsplit

import pytest

from pipelines.cli import main
from prospect.client import Client, ServerError
from prospect.errors import InputError
from prospect.protocol import Limits
from tests.model.tiny import INSTRUCTIONS, generate_frames
from tests.pipelines.serve.robots import ROBOT, TOKEN, run_server

UPLOAD_SECONDS = 0.4
UNAUTHORIZED_REQUEST = b"POST /sessions HTTP/1.1\r\nHost: a\r\nContent-Length: 100000\r\n\r\n"
HEALTH_REQUEST = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"
PARTIAL_HEADERS = b"GET /health HTTP/1.1\r\nHost: a"


@pytest.fixture
def bind_attempts(monkeypatch):
    """Record and fail each attempt to listen, so that no test opens a port to the network."""
    hosts = []

    def reject_bind(address, **_options):
        hosts.append(address[0])
        raise OSError(errno.EADDRNOTAVAIL, "Binding is disabled in this test")

    monkeypatch.setattr(socket, "create_server", reject_bind)
    return hosts


@pytest.mark.parametrize("host", ["0.0.0.0", "0", "::", "192.0.2.10"])
def test_serve_on_network_without_tls_is_rejected_before_binding(checkpoint, bind_attempts, capsys, host):
    assert main(["serve", str(checkpoint), f"--host={host}"]) == 2
    assert "--trust-network" in capsys.readouterr().err
    assert bind_attempts == []


@pytest.mark.parametrize(
    ("options", "expected_host"),
    [
        (["--host=0.0.0.0", "--trust-network"], "0.0.0.0"),
        (["--host=localhost"], "127.0.0.1"),
        (["--host=::1"], "::1"),
    ],
)
def test_serve_on_loopback_or_trusted_network_binds(checkpoint, bind_attempts, options, expected_host):
    main(["serve", str(checkpoint), *options])
    assert bind_attempts == [expected_host]


@pytest.mark.parametrize(
    "url",
    [
        "http://192.0.2.10:5801",
        "HTTP://robots.invalid",
        "robots.invalid:5801",
        "http://localhost@robots.invalid",
        "http://127.0.0.1.invalid",
    ],
)
def test_client_with_plain_http_to_network_needs_trust_network(url):
    with pytest.raises(InputError, match="trust_network=True"):
        Client(url, TOKEN)
    Client(url, TOKEN, trust_network=True)  # The constructor opens no connection.


@pytest.mark.parametrize("host", ["localhost", "127.0.0.2", "[::1]"])
def test_client_with_plain_http_to_loopback_rejects_only_certificate(host):
    Client(f"http://{host}:5801", TOKEN)
    with pytest.raises(InputError, match="`certificate` has no effect"):
        Client(f"http://{host}:5801", TOKEN, certificate="cert.pem")


@pytest.fixture(scope="module")
def server_address(agent):
    with run_server(agent, upload_seconds=UPLOAD_SECONDS) as server:
        yield "127.0.0.1", urlsplit(server.url).port


def wait_for_disconnect(connection, repeated_bytes):
    """Send `repeated_bytes` every 50 ms. Return whether the server closed the connection within 5 s."""
    deadline = time.monotonic() + 5
    with contextlib.suppress(ConnectionError):
        while time.monotonic() < deadline:
            if select.select([connection], [], [], 0.05)[0] and not connection.recv(2**16):
                return True
            connection.sendall(repeated_bytes)
        return False
    return True


@pytest.mark.parametrize(
    ("first_bytes", "repeated_bytes"),
    [
        pytest.param(b"", b"", id="no bytes"),
        pytest.param(PARTIAL_HEADERS, b"", id="stalled headers"),
        pytest.param(PARTIAL_HEADERS, b"a", id="slow headers"),
        pytest.param(HEALTH_REQUEST + PARTIAL_HEADERS, b"a", id="slow headers of second request"),
        pytest.param(UNAUTHORIZED_REQUEST, b"", id="stalled body after 401"),
        pytest.param(UNAUTHORIZED_REQUEST, b"a", id="slow body after 401"),
    ],
)
def test_incomplete_request_times_out(server_address, first_bytes, repeated_bytes):
    with socket.create_connection(server_address) as connection:
        connection.sendall(first_bytes)
        assert wait_for_disconnect(connection, repeated_bytes)


def test_idle_connection_between_requests_outlives_header_timeout(server_address):
    with contextlib.closing(http.client.HTTPConnection(*server_address)) as connection:
        for delay_seconds in 0, 2 * UPLOAD_SECONDS:
            time.sleep(delay_seconds)
            connection.request("GET", "/health")
            assert b'"ready":true' in connection.getresponse().read()


def add_unknown_fields(value):
    if not isinstance(value, dict):
        return value
    return {key: add_unknown_fields(item) for key, item in value.items()} | {"unknown_field": 1}


class ResponseEditingClient(Client):
    """Applies `edit_response` to the JSON of each response of a real server."""

    def __init__(self, url, edit_response):
        super().__init__(url, TOKEN)
        self._edit_response = edit_response

    def send_request(self, *args, **kwargs):
        body = super().send_request(*args, **kwargs)
        return body and json.dumps(self._edit_response(json.loads(body))).encode()


def test_client_accepts_unknown_fields_and_ending(agent):
    with run_server(agent) as server:
        client = ResponseEditingClient(server.url, lambda body: add_unknown_fields(body) | {"ended": "new"})
        session = client.open(INSTRUCTIONS[0])
        assert session.embodiment == ROBOT
        assert session.limits == Limits()
        assert session.step(generate_frames(1)[0]).ended == "new"
        assert client.get_health().sessions == 1


def test_client_with_unknown_action_raises_server_error(server):
    client = ResponseEditingClient(server.url, lambda body: body | {"actions": [1, 9]})
    with client.open(INSTRUCTIONS[0]) as session, pytest.raises(ServerError, match="expected format"):
        session.step(generate_frames(1)[0])
