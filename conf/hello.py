"""A starter service. Rouse runs this file and says where to listen in HOST and PORT."""

import json
import os
import socket
import sys
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from urllib.parse import urlsplit


def respond(method: str, path: str, body: bytes) -> dict[str, object]:
    """Replace this with your own code."""
    return {"hello": "from Python", "method": method, "path": path, "bytes": len(body)}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self) -> None:
        path, body = urlsplit(self.path).path, self.read_body()
        reply: dict[str, object] = {"ok": True}
        if path != "/healthz":
            sys.stdout.write(f"{self.command} {path}\n")
            reply = respond(self.command, path, body)
        text = json.dumps(reply).encode() + b"\n"
        self.send_response_only(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(text)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def read_body(self) -> bytes:
        if "Transfer-Encoding" not in self.headers:
            length = int(self.headers.get("Content-Length", 0))
            body = self.rfile.read(length)
            if len(body) < length:
                raise ConnectionError("the request was broken off")
            return body
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:size])
        self.rfile.readline()
        return b"".join(chunks)


address = (os.environ.get("HOST", "127.0.0.1"), int(os.environ.get("PORT", "8000")))


class Server(ThreadingTCPServer):
    address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128


Server(address, Handler).serve_forever()
