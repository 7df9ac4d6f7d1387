"""Two fixes to uvicorn's httptools protocol, for which uvicorn has no setting.

- It buffers a request's headers with no limit. Here they have one.
- It drops the body of a request with an `Upgrade` header, which Java's HTTP client sends on its first request.

uvicorn's h11 protocol has neither fault, but it is pure Python and costs more for each streamed token.
This class overrides undocumented methods, so pyproject.toml caps uvicorn's version. Before raising the cap,
run tests/service/test_requests.py.
"""

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MAX_HEADER_BYTES = 64 << 10


class HttpProtocol(HttpToolsProtocol):
    _header_bytes: int | None = None  # None except while headers are being read
    _offers_upgrade = False

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._offers_upgrade = self.parser.should_upgrade()
        if not self._offers_upgrade:
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self._offers_upgrade:
            super().on_message_complete()

    def data_received(self, data: bytes) -> None:
        super().data_received(b"")  # cancels the keep-alive timer
        # The read in which a request starts is not counted, since most of it may be the previous request's body.
        in_headers = self._header_bytes is not None
        try:
            self._feed(data)
        except httptools.HttpParserError:
            self.send_400_response("This is not a valid HTTP/1.1 request. gRPC has a port of its own.")
            return
        if in_headers and self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > _MAX_HEADER_BYTES:
                self.send_400_response(f"The request's headers are over the limit of {_MAX_HEADER_BYTES} bytes.")

    def _feed(self, data: bytes) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                # httptools stops parsing at an upgrade. Give a new parser the same request without that header.
                kept = [b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade"]
                if len(kept) == len(self.headers):
                    raise httptools.HttpParserError from None
                line = b"%s %s HTTP/1.1\r\n" % (self.parser.get_method(), self.url)
                data = b"".join([line, *kept, b"\r\n", data[upgrade.args[0] :]])
                self.parser = httptools.HttpRequestParser(self)
