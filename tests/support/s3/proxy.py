"""Stands between a client and the S3 server, and drops, delays or refuses requests."""

import http.client
import socket
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

KEY, SECRET = "dummy-access-key-id", "dummy-secret-access-key"


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes


class Proxy(ThreadingHTTPServer):
    """`fault` is asked about each request, and may sleep. It answers None, or a status to refuse with, or one of:

    "drop" (the store never gets it), "mute" (it is carried out, and the answer is lost), "cut" (half of the answer
    arrives), "hang" (no answer ever).
    """

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target, self.fault, self.closing = port, lambda request: None, threading.Event()
        self.log = []  # of each request, and the bytes that it was answered with
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def forward(self, request):
        connection = http.client.HTTPConnection("127.0.0.1", self.target, timeout=30)
        try:
            connection.request(request.method, request.path, request.body, request.headers)
            answer = connection.getresponse()
            return answer.status, answer.getheaders(), answer.read()
        finally:
            connection.close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):  # a client that was killed
            super().handle_error(request, address)

    def server_close(self):
        self.closing.set()
        self.shutdown()
        super().server_close()


class _Relay(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def relay(self):
        length = int(self.headers.get("Content-Length", 0))
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        request = Request(self.command, self.path, headers, self.rfile.read(length))
        fault = self.server.fault(request) if len(request.body) == length else "drop"
        if isinstance(fault, int):
            code = {403: "AccessDenied", 500: "InternalError", 501: "NotImplemented", 503: "SlowDown"}[fault]
            body = f"<Error><Code>{code}</Code><Message>{code} for {KEY}</Message></Error>".encode()
            return self.answer(fault, [("Content-Length", len(body))], b"" if self.command == "HEAD" else body)
        if fault in (None, "mute", "cut"):
            status, headers, body = self.server.forward(request)
            self.server.log.append((request, len(body)))
            if self.command != "HEAD":
                headers = [each for each in headers if each[0].lower() != "content-length"]
                headers.append(("Content-Length", len(body)))
            if fault is None:
                return self.answer(status, headers, body)
            if fault == "cut" and body:
                self.answer(status, headers, body[: len(body) // 2])
        if fault == "hang":
            self.server.closing.wait()
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay
