"""The page of the example stack. Rouse's variables say where the other two services are."""

import os
import socket
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def address_of(service: str) -> tuple[str, int]:
    return os.environ[f"{service}_SERVICE_HOST"], int(os.environ[f"{service}_SERVICE_PORT"])


def greeting() -> str:
    greeter = HTTPConnection(*address_of("GREETER"))
    greeter.request("GET", "/")
    return greeter.getresponse().read().decode()


def count_visit() -> int:
    with socket.create_connection(address_of("COUNTER")) as counter:
        counter.sendall(b"add\n")
        return int(counter.makefile().readline())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if self.path != "/":
            self.send_error(404)
            return
        page = f"{greeting()}, visitor number {count_visit()}.\n".encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/plain")
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        self.wfile.write(page)


ThreadingHTTPServer((os.environ["HOST"], int(os.environ["PORT"])), Handler).serve_forever()
