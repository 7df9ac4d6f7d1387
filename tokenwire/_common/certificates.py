"""Follows TLS files that are renewed while a server runs. Each handshake checks whether they have changed."""

import logging
import os
import ssl
import threading
from pathlib import Path

import grpc

log = logging.getLogger(__name__)


class RenewedCertificates:
    """Files that do not load, such as a new certificate beside the old key, leave the last good ones in use."""

    def __init__(self, certfile: str, keyfile: str, ca_certs: str | None) -> None:
        self._certfile, self._keyfile, self._ca_certs = certfile, keyfile, ca_certs
        self._lock = threading.Lock()  # gRPC shakes hands on threads of its own
        self._versions = self._file_versions()
        self._load()

    def grpc_credentials(self) -> grpc.ServerCredentials:
        def current() -> grpc.ServerCertificateConfiguration:
            self._refresh()
            return self._for_grpc

        return grpc.dynamic_ssl_server_credentials(self._for_grpc, current, self._ca_certs is not None)

    def on_http_handshake(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        """An SSLContext's `sni_callback`, which runs whether or not the client names a host."""
        self._refresh()
        connection.context = self._for_http

    def _refresh(self) -> None:
        with self._lock:
            if (versions := self._file_versions()) == self._versions:
                return
            self._versions = versions
            try:
                self._load()
            except OSError as error:
                log.warning("The TLS files changed but do not load, so the old ones stay in use: %s", error)

    def _load(self) -> None:
        pair = Path(self._keyfile).read_bytes(), Path(self._certfile).read_bytes()
        authority = Path(self._ca_certs).read_bytes() if self._ca_certs else None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._certfile, self._keyfile, password="")
        if self._ca_certs:
            context.load_verify_locations(self._ca_certs)
            context.verify_mode = ssl.CERT_REQUIRED
        self._for_http, self._for_grpc = context, grpc.ssl_server_certificate_configuration([pair], authority)

    def _file_versions(self) -> list[tuple[int, int]]:
        try:
            stats = [os.stat(path) for path in (self._certfile, self._keyfile, self._ca_certs) if path]
        except OSError:
            return []
        return [(stat.st_ino, stat.st_mtime_ns) for stat in stats]
