"""`prospect serve` as a user starts it."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from pipelines.cli import main
from pipelines.data.session_recordings import find_recordings, read_recording
from pipelines.serve.tokens import find_token
from prospect.client import ServerError
from tests.model.tiny import INSTRUCTIONS, generate_frames
from tests.pipelines.serve.robots import TOKEN, Server, compute_local_chunks, request_chunks, run_server

INSTRUCTION = INSTRUCTIONS[0]
HEAVY_MODULES = {"ray", "deepspeed", "mlflow", "moderngl", "habitat_sim", "navigation.simulators.builtin"}
PROGRAM = f"""
import sys, pipelines.cli
code = pipelines.cli.main(sys.argv[1:])
assert not {HEAVY_MODULES} & set(sys.modules), {HEAVY_MODULES} & set(sys.modules)
sys.exit(code)
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("PROSPECT_TOKEN", raising=False)
    return tmp_path


@contextlib.contextmanager
def start_server_process(*arguments):
    command = [sys.executable, "-c", PROGRAM, "serve", *map(str, arguments), "--port=0", "--json"]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


@pytest.mark.integration
@pytest.mark.parametrize("stop_signal", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.long)])
def test_serve_by_default_binds_loopback_and_never_prints_token(checkpoint, agent, home, stop_signal):
    with start_server_process(
        checkpoint, "--device=cpu", "--record", home / "sessions", "--instruction", INSTRUCTION
    ) as process:
        log = ""
        while not (ready := re.search(r"Ready at (\S+)", log)):
            line = process.stderr.readline()
            assert line, log
            log += line
        token_path = home / ".config/prospect/token"
        token = token_path.read_text().strip()
        server = Server(ready[1], token)
        assert {connection.laddr.ip for connection in process.net_connections()} == {"127.0.0.1"}
        assert (len(token), token_path.stat().st_mode & 0o777) == (43, 0o600)
        assert server.send_request("GET", "/health", {}).json() == {"ready": True, "sessions": 0}
        assert (
            server.send_request("POST", "/sessions", {}, json={"instruction": INSTRUCTION}).status_code == 401
        )
        assert (
            server.create_raw_streamvln_client("").step(generate_frames(1)[0])
            == compute_local_chunks(agent, INSTRUCTION, generate_frames(1))[0]
        )
        assert request_chunks(
            server.create_client().open(INSTRUCTION), generate_frames(3)
        ) == compute_local_chunks(agent, INSTRUCTION, generate_frames(3))
        os.kill(process.pid, stop_signal)
        log += process.stderr.read()
        assert (process.wait(), json.load(process.stdout)) == (0, {"url": server.url}), log
    assert token not in log
    assert "Traceback" not in log
    assert sorted(len(read_recording(path).answers) for path in find_recordings(home / "sessions")) == [1, 3]
    assert find_token(None) == (token, str(token_path))


def test_find_token_prefers_file_to_environment(home, monkeypatch):
    monkeypatch.setenv("PROSPECT_TOKEN", TOKEN)
    (home / "mine").write_bytes(b"\xef\xbb\xbfsaved-in-notepad-0123\r\n")
    assert [find_token(None)[0], find_token("~/mine")[0]] == [TOKEN, "saved-in-notepad-0123"]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--max-sessions=0", "--max-sessions: Input should be greater than 0"),
        ("--idle-seconds=nan", "--idle-seconds"),
        ("--token-file=~/short", "at least 16"),
        ("--tls-key=nowhere.pem", "--tls-cert and --tls-key"),
        ("--tls-cert=", "--tls-cert and --tls-key"),
        ("--port={busy}", "Address already in use"),
        ("--port=70000", "Check --host and --port"),
        ("--host=", "--host is empty"),
        ("--instruction=\u200b", "--instruction: The instruction has no visible text"),
        ("--instruction=\udcff", "--instruction: The instruction has the unpaired surrogate"),
        pytest.param("--instruction=" + "a" * 4097, "4,097 bytes", id="long instruction"),
        ("--record=", "--record is empty"),
        ("--token-file=", "--token-file is empty"),
        ("--record=~/short", "Cannot write"),
    ],
)
def test_serve_with_invalid_option_names_it_before_loading_model(checkpoint, home, capsys, option, message):
    (home / "short").write_text("secret")
    with socket.create_server(("127.0.0.1", 0)) as busy_socket:
        assert main(["serve", str(checkpoint), "--port=0", option.format(busy=busy_socket.getsockname()[1])])
    error = capsys.readouterr().err
    assert message in error
    assert "secret" not in error


def test_server_with_tls_serves_only_clients_that_trust_certificate(agent, home):
    certificate = str(home / "cert.pem")
    key = str(home / "key.pem")
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=robots -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    with run_server(agent, tls=(certificate, key)) as server:
        chunks = request_chunks(
            server.create_client(certificate=certificate).open(INSTRUCTION), generate_frames(2)
        )
        assert chunks == compute_local_chunks(agent, INSTRUCTION, generate_frames(2))
        with pytest.raises(ServerError, match="CERTIFICATE_VERIFY_FAILED"):
            server.create_client(retries=0).open(INSTRUCTION)


def test_client_imports_only_prospect_package():
    heavy = HEAVY_MODULES | {"torch", "transformers", "fastapi", "model", "navigation", "infra", "pipelines"}
    program = f"import sys, prospect.client; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
