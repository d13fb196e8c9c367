"""Proxies on loopback."""

import contextlib
import http.server
import json
import threading
import types

import httpx2


class Quiet(http.server.BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass


@contextlib.contextmanager
def json_proxy(server, added=None):
    """Parses each reply, as those for disaggregated prefill do.

    `added` has fields to put in each request. Any failure becomes a bare 500.
    """

    class Handler(Quiet):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            try:
                response = server.http.post(self.path, json=body | (added or {}))
                status, reply = 200, json.dumps(response.raise_for_status().json())
            except (ValueError, httpx2.HTTPStatusError):
                status, reply = 500, "Internal Server Error"
            self.send_response(status)
            self.end_headers()
            self.wfile.write(reply.encode())

    with listening(Handler) as url:
        yield url


@contextlib.contextmanager
def switch(server):
    """One address for whichever server is its `server`, which may be changed.

    `failures` has what the next requests get instead: a status, or None for a broken connection.
    """
    state = types.SimpleNamespace(server=server, failures=[])

    class Handler(Quiet):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if state.failures:
                return (status := state.failures.pop(0)) and self.send_error(status)
            headers = {"Content-Type": "application/json"}
            response = state.server.http.post(self.path, content=body, headers=headers)
            self.send_response(response.status_code)
            self.send_header("Content-Type", response.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(response.content)

    with listening(Handler) as state.url:
        yield state


@contextlib.contextmanager
def listening(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()
