"""A proxy on loopback that parses each reply, as those for disaggregated prefill do."""

import contextlib
import http.server
import json
import threading

import httpx2


@contextlib.contextmanager
def json_proxy(server, added=None):
    """`added` has fields to put in each request. Any failure becomes a bare 500."""

    class Handler(http.server.BaseHTTPRequestHandler):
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

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()
