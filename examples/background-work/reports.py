"""A POST queues a slow job, /busy says whether any job is left, and / counts the finished ones."""

import json
import time
from wsgiref.types import StartResponse, WSGIEnvironment

from redis import Redis
from rq import Queue

redis = Redis("redis")
queue = Queue(connection=redis)


def make_report(seconds: float) -> None:
    time.sleep(seconds)
    redis.incr("reports")


def application(environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
    answer: object
    if environ["PATH_INFO"] == "/busy":
        answer = queue.count + queue.started_job_registry.count > 0
    elif environ["REQUEST_METHOD"] == "POST":
        seconds = float(environ["QUERY_STRING"] or 90)
        answer = {"queued": queue.enqueue(make_report, seconds).id}
    else:
        answer = {"reports": redis.incrby("reports", 0)}
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps(answer).encode()]
