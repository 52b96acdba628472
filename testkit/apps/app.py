"""The program behind the gateway in tests. It does as it is told, and keeps a journal.

Its one argument is a directory, in which these files steer it:
    hold    it does not listen while this exists
    go-PID  lets one instance listen all the same
    fail    it exits with status 3 instead of listening
    sick    /healthz answers 500
    sick-PID  the same for one instance
    refuse, refuse-PID  an assignment is answered 500
    ponder  an assignment is not answered while this exists
    working  /busy answers true
    linger  it does not exit on SIGTERM while this exists
With RAW=1 it speaks no HTTP: it greets, echoes until its client has closed, and says how much came.
It appends what happens to it to journal.jsonl there.
"""

import base64
import contextlib
import fcntl
import hashlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from http.client import HTTPConnection, HTTPResponse
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer
from urllib.parse import parse_qsl, urlsplit

HOME = Path(sys.argv[1])
JOURNAL = os.open(HOME / "journal.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
# In a container, the tests know a process by its id on the machine.
PID = int(os.readlink("/host/proc/self")) if os.path.exists("/host/proc/self") else os.getpid()
HOARD: list[bytes] = []
ASSIGNED: list[object] = []


def note(event: str, **details: object) -> None:
    line = {"event": event, "pid": PID, "time": time.time(), **details}
    os.write(JOURNAL, json.dumps(line).encode() + b"\n")


def setting(name: str) -> float:
    return float(os.environ.get(name, "0"))


def wait_while(name: str) -> None:
    while (HOME / name).exists():
        time.sleep(0.005)


def call(service: str, path: str) -> HTTPResponse:
    host, port = (os.environ[f"{service}_SERVICE_{part}"] for part in ("HOST", "PORT"))
    other = HTTPConnection(host, int(port))
    other.request("GET", path)
    return other.getresponse()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.0" if setting("HTTP_10") else "HTTP/1.1"
    timeout = setting("CLOSE_IDLE_AFTER") or None
    disable_nagle_algorithm = True
    query: dict[str, str]
    in_flight = 0
    counting = threading.Lock()
    worker = threading.Lock() if setting("ONE_WORKER") else contextlib.nullcontext()

    def dispatch(self) -> None:
        if setting("NOTE_PROBES") and self.path == "/healthz":
            note("probe", host=self.headers["Host"])
        if os.environ.get("ALLOWED_HOST") not in (None, self.headers["Host"]):
            self.begin(400, {"Content-Length": "0"})
            return
        with self.worker:
            self.route()

    def route(self) -> None:
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        if url.path == "/healthz":
            is_sick = (HOME / "sick").exists() or (HOME / f"sick-{PID}").exists()
            self.begin(500 if is_sick else 200, {"Content-Length": "0"})
            return
        if url.path == os.environ.get("ASSIGN_PATH", "/__skipper/assign"):
            self.assign()
            return
        with self.counting:
            Handler.in_flight += 1
            note("request", method=self.command, path=self.path, in_flight=Handler.in_flight)
        self.is_counted = True
        usual = self.run_command if "ANSWER_WITH" in os.environ else self.describe
        try:
            getattr(self, "serve_" + url.path.strip("/"), usual)()
        except (EOFError, ConnectionError):
            note("broken_off", path=self.path)
            self.close_connection = True
        finally:
            self.uncount()

    do_GET = do_HEAD = do_POST = do_PUT = do_OPTIONS = dispatch

    def assign(self) -> None:
        function = json.loads(self.headers["X-Skipper-Function"])
        note(
            "assign", method=self.command, function=function, token=self.headers["X-Skipper-Token"]
        )
        wait_while("ponder")
        is_refused = (HOME / "refuse").exists() or (HOME / f"refuse-{PID}").exists()
        ASSIGNED.extend([] if is_refused else [function])
        self.begin(500 if is_refused else 200, {"Content-Length": "0"})

    def uncount(self) -> None:
        with self.counting:
            Handler.in_flight -= self.is_counted
            self.is_counted = False

    def log_message(self, format: str, *args: object) -> None:
        pass

    def begin(self, status: int, headers: dict[str, str]) -> None:
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def read_exactly(self, length: int) -> bytes:
        data = self.rfile.read(length)
        if len(data) < length:
            raise EOFError
        return data

    def pieces(self) -> Iterator[bytes]:
        if "Transfer-Encoding" not in self.headers:
            length = int(self.headers.get("Content-Length", 0))
            for start in range(0, length, 65536):
                yield self.read_exactly(min(65536, length - start))
            return
        while line := self.rfile.readline():
            size = int(line, 16)
            yield self.read_exactly(size + 2)[:size]
            if size == 0:
                return
        raise EOFError

    def chunk(self, data: bytes) -> None:
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def describe(self) -> None:
        """Says what arrived, after ?sleep=SECONDS, and once the file ?while=NAME is gone."""
        wait_while(self.query.get("while", "nothing"))
        body = b"".join(self.pieces())
        note("whole", path=self.path, length=len(body))
        time.sleep(float(self.query.get("sleep", 0)))
        reply = {
            "pid": PID,
            "path": self.path,
            "headers": {name.lower(): value for name, value in self.headers.items()},
            "sha256": hashlib.sha256(body).hexdigest(),
            "connection": self.client_address[1],
            "env": dict(os.environ),
            "argv": sys.argv[2:],
            "cwd": os.getcwd(),
            "assigned": ASSIGNED,
        }
        text = json.dumps(reply).encode()
        self.uncount()
        self.begin(int(setting("STATUS")) or 200, {"Content-Length": str(len(text))})
        if self.command != "HEAD":
            self.wfile.write(text)

    def serve_events(self) -> None:
        """One event, then another once the file ?while=NAME is gone."""
        self.begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        self.chunk(b"data: first\n\n")
        wait_while(self.query["while"])
        self.chunk(b"data: last\n\n")
        self.chunk(b"")

    def serve_download(self) -> None:
        """The same with a declared length."""
        self.begin(200, {"Content-Length": "9"})
        self.wfile.write(b"first")
        wait_while(self.query["while"])
        self.wfile.write(b"last")

    def serve_trickle(self) -> None:
        self.begin(200, {"Transfer-Encoding": "chunked"})
        while True:
            self.chunk(b".")
            time.sleep(0.05)

    def serve_flood(self) -> None:
        """?mib=N, noting each time that a write makes no progress for a while."""
        length = int(self.query["mib"]) << 20
        self.begin(200, {"Content-Length": str(length)})
        self.connection.settimeout(0.5)
        sent = 0
        while sent < length:
            try:
                sent += self.connection.send(bytes(min(65536, length - sent)))
            except TimeoutError:
                note("stalled", sent=sent)
        # Otherwise the idle connection would be closed while the gateway may still reuse it.
        self.connection.settimeout(self.timeout)

    def serve_echo(self) -> None:
        """Sends each piece of the body back as it arrives."""
        self.begin(200, {"Transfer-Encoding": "chunked"})
        for piece in filter(None, self.pieces()):
            self.chunk(piece)
        self.chunk(b"")

    def serve_raw(self) -> None:
        """Answers with the bytes of ?hex=, and closes; with ?open=1, reads the body instead."""
        self.wfile.write(bytes.fromhex(self.query.get("hex", "")))
        self.close_connection = "open" not in self.query
        if not self.close_connection:
            b"".join(self.pieces())

    def serve_websocket(self) -> None:
        """Echoes frames until the closing one."""
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        self.begin(
            101, {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Accept": accept}
        )
        self.close_connection = True
        opcode = 0
        while opcode & 0xF != 8:
            opcode, short = self.read_exactly(2)
            extended = self.read_exactly({126: 2, 127: 8}.get(short & 127, 0))
            mask = self.read_exactly(4)
            masked = self.read_exactly(int.from_bytes(extended, "big") or short & 127)
            pad = (mask * len(masked))[: len(masked)]
            data = (int.from_bytes(masked) ^ int.from_bytes(pad)).to_bytes(len(masked))
            self.wfile.write(bytes([opcode, short & 127]) + extended + data)

    def serve_print(self) -> None:
        for _ in range(int(self.query.get("times", 1))):
            print(self.query["text"])
        self.describe()

    def serve_burn(self) -> None:
        """Has a child process use a core until the file ?while=NAME is gone."""
        loop = 'while [ -e "$0" ]; do :; done'
        subprocess.Popen(["sh", "-c", loop, HOME / self.query["while"]])
        self.begin(200, {"Content-Length": "0"})

    def serve_busy(self) -> None:
        answer = json.dumps((HOME / "working").exists()).encode()
        self.begin(200, {"Content-Length": str(len(answer))})
        self.wfile.write(answer)

    def serve_call(self) -> None:
        """Passes on the answer of the service whose variables begin with ?to=NAME."""
        response = call(self.query["to"], "/")
        body = response.read()
        self.begin(response.status, {"Content-Length": str(len(body))})
        self.wfile.write(body)

    def run_command(self) -> None:
        """Answers with the output of the command in ANSWER_WITH, which is a list in JSON."""
        done = subprocess.run(json.loads(os.environ["ANSWER_WITH"]), capture_output=True)
        body = done.stdout + done.stderr
        self.begin(500 if done.returncode else 200, {"Content-Length": str(len(body))})
        self.wfile.write(body)

    def serve_redirect(self) -> None:
        self.begin(302, {"Location": self.query["to"], "Content-Length": "0"})

    def serve_hoard(self) -> None:
        HOARD.append(b"x" * (int(self.query["mib"]) << 20))
        self.describe()

    def serve_exit(self) -> None:
        os._exit(7)

    def serve_finish(self) -> None:
        """Answers, and then exits in good order."""
        self.server.shutdown()
        self.server.server_close()
        self.describe()
        os._exit(0)

    def serve_deafen(self) -> None:
        """Closes the port but keeps running."""
        self.server.shutdown()
        self.server.server_close()
        self.close_connection = True
        self.begin(200, {"Content-Length": "0", "Connection": "close"})


class RawHandler(StreamRequestHandler):
    def handle(self) -> None:
        total = 0
        with contextlib.suppress(ConnectionError):
            self.wfile.write(b"hello %d\n" % PID)
            while data := self.connection.recv(1 << 18):
                total += len(data)
                self.wfile.write(data)
            self.wfile.write(b"got %d\n" % total)


class Server(ThreadingTCPServer):
    address_family = socket.AF_INET6 if ":" in os.environ["HOST"] else socket.AF_INET
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = int(setting("BACKLOG")) or 256

    def verify_request(self, *_: object) -> bool:
        if setting("NOTE_CONNECTIONS"):
            note("connection")
        return True


def exit_in_good_order() -> None:
    wait_while("linger")
    if "CALL_AT_EXIT" in os.environ:
        with contextlib.suppress(OSError):
            call(os.environ["CALL_AT_EXIT"], "/last-words")
    # An exit closes the listener last, so it may take in a request after the others have been cut.
    if setting("STOP_LISTENING_FIRST"):
        server.socket.shutdown(socket.SHUT_RDWR)
    os._exit(0)


def terminate(*_: object) -> None:
    note("term")
    leave = threading.Timer(setting("EXIT_DELAY"), exit_in_good_order)
    leave.start()


signal.signal(signal.Signals[os.environ.get("STOP_SIGNAL", "SIGTERM")], terminate)
note("start")
if setting("LOCK"):
    try:
        fcntl.flock(os.open(HOME / "lock", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        note("locked_out")
        sys.exit(1)
while (HOME / "hold").exists() and not (HOME / f"go-{PID}").exists():
    time.sleep(0.005)
time.sleep(setting("START_DELAY"))
if (HOME / "fail").exists() or setting("FAIL"):
    print("cannot reach the database", os.environ.get("TOKEN", ""))
    sys.exit(3)
is_activated = os.environ.get("LISTEN_PID") == str(os.getpid()) and setting("LISTEN_FDS") == 1
handler = RawHandler if setting("RAW") else Handler
server = Server((os.environ["HOST"], int(os.environ["PORT"])), handler, not is_activated)
if is_activated:
    server.socket = socket.socket(fileno=3)
server.serve_forever(0.02)
threading.Event().wait()
