"""A gRPC server and client, on grpcio. Messages are plain bytes, so there is nothing to generate.

talk.py serve DIRECTORY         it is NOT_SERVING while DIRECTORY/sick exists
talk.py CALL ADDRESS AUTHORITY  prints what comes back
"""

import os
import queue
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc


def shout(requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
    for request in requests:
        yield request.upper()
    context.set_trailing_metadata((("x-farewell", "bye"),))


def fail(_: bytes, context: grpc.ServicerContext) -> bytes:
    context.abort(grpc.StatusCode.FAILED_PRECONDITION, "not today")


def check(_: bytes, __: grpc.ServicerContext) -> bytes:
    return b"\x08\x02" if Path(sys.argv[2], "sick").exists() else b"\x08\x01"


def serve() -> None:
    talk: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "Shout": grpc.stream_stream_rpc_method_handler(shout),
        "Fail": grpc.unary_unary_rpc_method_handler(fail),
    }
    health: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "Check": grpc.unary_unary_rpc_method_handler(check)
    }
    handlers = [
        grpc.method_handlers_generic_handler("test.Talk", talk),
        grpc.method_handlers_generic_handler("grpc.health.v1.Health", health),
    ]
    server = grpc.server(ThreadPoolExecutor(8), handlers)
    server.add_insecure_port(f"{os.environ['HOST']}:{os.environ['PORT']}")
    server.start()
    server.wait_for_termination()


def converse(channel: grpc.Channel, messages: list[bytes], pause: float) -> None:
    """Waits for each reply before it sends the next message."""
    outbox: queue.Queue[bytes] = queue.Queue()
    method: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream("/test.Talk/Shout")
    replies = method(iter(outbox.get, b""), timeout=40)
    for message in messages:
        outbox.put(message)
        reply = next(replies)
        print(reply[:5].decode(), len(reply))
        time.sleep(pause)
    outbox.put(b"")
    print(list(replies), replies.code().name, *(pair[1] for pair in replies.trailing_metadata()))


def flood(channel: grpc.Channel) -> None:
    """Sends without waiting for the replies."""
    method: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream("/test.Talk/Shout")
    replies = list(method(iter([b"x" * 2_000_000] * 20), timeout=40))
    print(len(replies), sum(map(len, replies)))


def call(name: str, address: str, authority: str) -> None:
    options = [("grpc.default_authority", authority), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(address, options) as channel:
        try:
            if name == "chat":
                converse(channel, [b"one", b"two", b"three"], 0)
            elif name == "long":
                converse(channel, [b"x" * 2_000_000] * 3, 1)
            elif name == "flood":
                flood(channel)
            else:
                method: grpc.UnaryUnaryMultiCallable[bytes, bytes]
                method = channel.unary_unary("/test.Talk/Fail")
                method(b"", timeout=40)
        except grpc.RpcError as error:
            print(error.code().name, error.details())


if sys.argv[1] == "serve":
    serve()
else:
    call(*sys.argv[1:4])
