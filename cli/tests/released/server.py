"""The program of the recorded services. It answers every request with its process id."""

import json
import os
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        body = json.dumps({"pid": os.getpid()}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self) -> None:
        self.do_GET()


TCPServer.allow_reuse_address = True
TCPServer((os.environ["HOST"], int(os.environ["PORT"])), Handler).serve_forever()
