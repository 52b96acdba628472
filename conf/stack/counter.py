"""A TCP service. It answers each line with the next number, which it keeps in visits.db."""

import os
import sqlite3
from contextlib import closing
from socketserver import StreamRequestHandler, ThreadingTCPServer


def next_number() -> int | None:
    with closing(sqlite3.connect("visits.db")) as database, database:
        database.execute("create table if not exists visits (number integer primary key)")
        return database.execute("insert into visits default values").lastrowid


class Handler(StreamRequestHandler):
    def handle(self) -> None:
        for _ in self.rfile:
            self.wfile.write(f"{next_number()}\n".encode())


ThreadingTCPServer((os.environ["HOST"], int(os.environ["PORT"])), Handler).serve_forever()
