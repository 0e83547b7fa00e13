"""The HTTP server, with the token and the certificate of the latest settings."""

import socket
import ssl
from collections import Counter

import uvicorn
from starlette.types import ASGIApp

from finitewatch.daemon.settings import Settings
from finitewatch.exporters.api.token import RequireToken
from finitewatch.protocol.endpoints import join_address

_MAX_CONNECTIONS = 256


class HttpServer:
    def __init__(
        self, bound_socket: socket.socket, settings: Settings, app: ASGIApp, denials: Counter[str]
    ) -> None:
        self.settings, self._socket = settings, bound_socket
        scheme = "https" if settings.tls else "http"
        self.url = f"{scheme}://{join_address(*bound_socket.getsockname()[:2])}"
        config = uvicorn.Config(
            RequireToken(app, lambda: self.settings.token, denials),
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            lifespan="off",
            ws="none",
            limit_concurrency=_MAX_CONNECTIONS,
            timeout_graceful_shutdown=2,
        )
        config.load()
        if settings.tls:
            settings.tls.sni_callback = self._on_handshake
            config.ssl = settings.tls
        self._server = uvicorn.Server(config)

    def run(self) -> None:
        self._server.run([self._socket])

    def stop(self) -> None:
        self._server.should_exit = True

    def _on_handshake(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        """Applies a reloaded certificate. OpenSSL calls this at every handshake, SNI or not."""
        if self.settings.tls:
            connection.context = self.settings.tls
