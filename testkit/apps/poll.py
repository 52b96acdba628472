"""A worker that polls for ever: poll.py HTTP_ADDRESS TCP_ADDRESS."""

import socket
import sys
import time
from http.client import HTTPConnection

host, port = sys.argv[2].rsplit(":", 1)
cache = socket.create_connection((host, int(port)))
while True:
    api = HTTPConnection(sys.argv[1])
    api.request("GET", "/?while=busy")
    api.getresponse().read()
    api.close()
    cache.sendall(b"ping")
    cache.recv(100)
    time.sleep(0.1)
