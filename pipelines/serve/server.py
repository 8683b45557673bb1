"""The listening socket, TLS and uvicorn. The socket and TLS are set up before the model is loaded."""

import functools
import socket
import ssl
from pathlib import Path
from typing import Self, cast

import uvicorn
from fastapi import FastAPI

from pipelines.serve.http_protocol import TimeoutProtocol
from prospect.errors import InputError
from prospect.protocol import is_loopback_host


class Listener:
    """A bound socket that serves an application. A robot that connects before `serve_app` waits for it."""

    def __init__(self, server_socket: socket.socket, url: str, tls_context: ssl.SSLContext | None) -> None:
        self.url = url
        self._socket = server_socket
        self._tls_context = tls_context
        self._server: uvicorn.Server | None = None

    @classmethod
    def bind_port(
        cls,
        host: str,
        port: int,
        certificate: str | None = None,
        key: str | None = None,
        trust_network: bool = False,
    ) -> Self:
        """Listen on `host` and `port`, with TLS if the PEM files `certificate` and `key` are given.

        Raises `InputError` if that fails, or for a non-loopback `host` without TLS or `trust_network`.
        """
        if not host:  # An unset shell variable gives this, and a socket would bind to every address.
            raise InputError("--host is empty. Give an address, or 0.0.0.0 for all of them.")
        tls_context = _load_tls_context(certificate, key)
        is_ipv6 = ":" in host
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        try:
            address = str(socket.getaddrinfo(host, None, family)[0][4][0])
            if not (tls_context or trust_network or is_loopback_host(address)):
                raise InputError(
                    f"--host {host} without TLS would expose the token and the frames to the network. "
                    "Give --tls-cert and --tls-key, or --trust-network if the network is trusted."
                )
            server_socket = socket.create_server((address, port), family=family)
        except (OSError, OverflowError, UnicodeError) as error:
            raise InputError(f"Cannot listen on {host}:{port} ({error}). Check --host and --port.") from None
        # Nagle's algorithm would delay each response by 40 ms.
        server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        scheme = "https" if tls_context else "http"
        url_host = f"[{host}]" if is_ipv6 else address
        bound_port = server_socket.getsockname()[1]
        return cls(server_socket, f"{scheme}://{url_host}:{bound_port}", tls_context)

    def serve_app(self, app: FastAPI) -> None:
        """Serve `app` until a termination signal or a call to `request_stop`."""
        tls_context = self._tls_context
        protocol = functools.partial(TimeoutProtocol, upload_seconds=app.state.limits.upload_seconds)
        config = uvicorn.Config(
            app,
            http=cast(type[TimeoutProtocol], protocol),
            ws="none",
            log_level="warning",
            access_log=False,
            server_header=False,
            timeout_keep_alive=75,  # A robot is silent while it moves, and a new handshake is slow.
            timeout_graceful_shutdown=5,
            ssl_context_factory=(lambda *_: tls_context) if tls_context else None,
        )
        self._server = uvicorn.Server(config)
        self._server.run([self._socket])

    def request_stop(self) -> None:
        """Make `serve_app` return. It may be called from another thread."""
        if self._server:
            self._server.should_exit = True


def _load_tls_context(certificate: str | None, key: str | None) -> ssl.SSLContext | None:
    if certificate is None and key is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(Path(certificate or "").expanduser(), key and Path(key).expanduser())
    except OSError as error:
        raise InputError(f"--tls-cert and --tls-key must be a PEM certificate and its key: {error}") from None
    return context
