"""A stand-in for an OpenAI-compatible API on a loopback port. A test sets `respond(body)`, and reads `seen`.

A response is a status, a body and, if it has any, its headers.
"""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-made-up-for-this-test"


def said(content):
    return 200, {"choices": [{"message": {"role": "assistant", "content": content}}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append({"path": self.path, "key": self.headers["Authorization"], **body})
        if response := self.server.respond(body):
            self.send_response(response[0])
            for name, value in dict(*response[2:], Location="/elsewhere").items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(response[1]).encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(monkeypatch):
    monkeypatch.setattr("refusal_bench.benchmark.judges.endpoint._FIRST_WAIT", 0.0)
    monkeypatch.setenv("JUDGE_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.closing = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
