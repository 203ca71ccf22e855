"""A scripted coach, a mock server, and a tiny model that takes advice."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from tiny_models import BOT, END, TOKENS, USER, make_module

from opdkern.rollout.chat import Reply

X, Y, C = map(TOKENS.index, "xyc")


def advisable_module():
    """Answers `xx` or `yy` as its prompt starts with x or y, and either at random if it starts with neither."""
    module = make_module(seed=4, initializer_range=0.05, max_position_embeddings=2048)
    optimizer = torch.optim.AdamW(module.parameters(), lr=5e-3)
    for step in range(100):
        optimizer.param_groups[0]["lr"] = 5e-3 * (1 - step / 100)
        answer, question = (
            torch.tensor([[X], [Y]]).repeat(8, 1),
            torch.randint(C, C + 4, (8, 3)).repeat_interleave(2, 0),
        )
        user, end, bot = (torch.full((16, 1), token) for token in (USER, END, BOT))
        for advice in ([answer], []):
            ids = torch.cat([user, *advice, question, end, bot, answer, answer, end], dim=1)
            labels = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - 3, -100)
            module(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return module


def block(request, tag):
    return re.search(f"<{tag}>\n(.*?)\n</{tag}>", request[-1]["content"], re.DOTALL)[1]


class ScriptedCoach:
    def __init__(self, script):
        self.script, self.requests, self.closed = script, [], False

    def submit(self, requests):
        self.requests += requests
        replies = map(self.script, requests)
        return [(reply if isinstance(reply, Reply) else Reply(reply)).as_future() for reply in replies]

    def close(self):
        self.closed = True


def completion(content, finish_reason="stop", **message):
    return {"choices": [{"finish_reason": finish_reason, "message": {"content": content, **message}}]}


class MockServer(ThreadingHTTPServer):
    """On loopback. `script(body)` gives a status and what to send."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.received = []
        self.script = lambda body: (200, completion("fine"))
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """A client that timed out has hung up."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.received.append({"path": self.path, "key": self.headers["Authorization"], **body})
        status, answer = self.server.script(body)
        data = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
