"""Faults and counters that a test can add to the mock hub."""

import re
import socket
from contextlib import contextmanager, suppress

from tests.support.mock_hub import RequestHandler


def reject_requests(monkeypatch, status, path_pattern="", headers=None):
    """Send an empty `status` response to requests whose path matches `path_pattern`."""
    handle_normally = RequestHandler.do_GET

    def handle_request(handler):
        if re.search(path_pattern, handler.path):
            handler.send_reply(status, headers or {})
        else:
            handle_normally(handler)

    for method in ("do_GET", "do_HEAD"):
        monkeypatch.setattr(RequestHandler, method, handle_request)


def reject_as_gated(monkeypatch, path_pattern):
    reject_requests(monkeypatch, 401, path_pattern, {"X-Error-Code": "GatedRepo"})


@contextmanager
def record_connections(monkeypatch):
    """Keep connections alive within the block, and yield a list with an entry for each."""
    sockets = []
    set_up_normally = RequestHandler.setup

    def set_up_connection(handler):
        sockets.append(handler.request)
        set_up_normally(handler)

    with monkeypatch.context() as patch:
        patch.setattr(RequestHandler, "protocol_version", "HTTP/1.1")
        patch.setattr(RequestHandler, "disable_nagle_algorithm", True)
        patch.setattr(RequestHandler, "setup", set_up_connection)
        yield sockets
    for connection in sockets:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
