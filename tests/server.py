"""An OpenAI-compatible server on loopback, whose replies a test decides."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Lock, Thread

HANG = object()


def completion(text=None, *calls, finish="stop", **fields):
    """Each call is a name, and its arguments as text."""
    made = [
        {"id": f"id{at}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for at, (name, arguments) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": text, **({"tool_calls": made} if made else {}), **fields}
    return {"choices": [{"index": 0, "message": message, "finish_reason": finish}]}


class FakeServer(ThreadingHTTPServer):
    """`answer` gets a request's body, and gives a text, a body, a `(status, text)` or HANG."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.headers = [], []
        self.models = ["served"]
        self.closing, self.lock = Event(), Lock()
        self.answer = lambda body: "Hello."

    def answers(self, *replies):
        """In turn; the last one from then on."""
        queue = list(replies)
        self.answer = lambda body: queue.pop(0) if len(queue) > 1 else queue[0]

    def __enter__(self):
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.requests.append(body)
            self.server.headers.append({name.lower(): value for name, value in self.headers.items()})
        reply = self.server.answer(body)
        if reply is HANG:
            self.server.closing.wait()
            return
        reply = completion(reply) if isinstance(reply, str) else reply
        status, text = reply if isinstance(reply, tuple) else (200, json.dumps(reply))
        self._send(status, text)

    def do_GET(self):
        self._send(200, json.dumps({"data": [{"id": name} for name in self.server.models]}))

    def _send(self, status, text):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text.encode())))
        self.send_header("Retry-After-Ms", "1")
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
