"""A scripted model for faults and exact counts, in process or behind a server on loopback. Its scores mean nothing."""

import json
import re
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal

import dspy
import numpy as np
from dspy.lm15 import Message, Response, Usage

LABELS = ("red", "green", "blue")
QUESTION = re.compile(r"item (\d+)")


class Colour(dspy.Signature):
    """Name the colour."""

    question: str = dspy.InputField()
    answer: Literal["red", "green", "blue"] = dspy.OutputField()


def gold(number):
    return LABELS[number % 3]


def make_rows(count, start=0):
    numbers = range(start, start + count)
    return [dspy.Example(question=f"item {n}", answer=gold(n)).with_inputs("question") for n in numbers]


def exact(example, prediction, trace=None):
    return example.answer == prediction.answer


def chance(*parts):
    return zlib.crc32(repr(parts).encode()) * 2654435761 % 2**32 / 2**32


def embed(texts):
    """Stands in for the text encoder where retrieval's quality is not the point."""
    return np.array([np.random.default_rng(zlib.crc32(text.encode())).normal(size=8) for text in texts])


def items_in(prompt):
    """The demos' numbers and the query's."""
    *demos, query = map(int, QUESTION.findall(prompt))
    return demos, query


def in_format(prompt, answer):
    """An answer as the prompt's adapter asks for it: DSPy's default, or PlainAdapter."""
    working = f"It looks {answer}."
    if "<answer>" in prompt:
        return (f"<plan>\n{working}\n</plan>\n" if "<plan>" in prompt else "") + f"<answer>\n{answer}\n</answer>"
    return f"{working}\nAnswer: {answer}" if prompt.endswith("Reasoning:") else answer


def learner(prompt):
    """Right on about a third of the items with no demos, and on more for each demo whose number ends in 0 to 3."""
    demos, query = items_in(prompt)
    skill = 0.35 + 0.12 * sum(demo % 10 < 4 for demo in demos)
    right = 0.7 * chance(query) + 0.3 * chance(query, demos) < skill
    return in_format(prompt, gold(query if right else query + 1))


class Engine:
    """`dspy.LM("scripted/model", engine=Engine())`"""

    def __init__(self, reply=learner):
        self.reply, self.prompts, self.requests = reply, [], []

    def __deepcopy__(self, memo):
        return self

    def complete(self, request):
        prompt = "\n".join([request.system or "", *(message.text or "" for message in request.messages)])
        self.prompts.append(prompt)
        self.requests.append(request)
        usage = Usage(input_tokens=len(prompt) // 4, output_tokens=3)
        return Response(None, request.model, Message.assistant(self.reply(prompt)), "stop", usage)


class Server(ThreadingHTTPServer):
    """Chat Completions on a free port. Use it in a `with`.

    `fault(number, handler)` sees each request first. If it returns true it has dealt with the request, through
    `handler.send(...)` or otherwise. `usage` replaces the reported (input, output) tokens.
    """

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, reply=learner, *, fault=None, latency=0.0, usage=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reply, self.fault, self.latency, self.usage = reply, fault, latency, usage
        self.bodies, self.busy, self.peak = [], 0, 0
        self.lock = threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    @property
    def count(self):
        return len(self.bodies)

    def lm(self, model="openai/gpt-4o-mini", **settings):
        return dspy.LM(model, **{"api_base": self.url, "api_key": "sk-test-secret", "model_type": "chat", **settings})

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients that time out or are killed hang up, which is no news."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        server = self.server
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.bodies.append(self.body)
            number = server.count
            server.busy += 1
            server.peak = max(server.peak, server.busy)
        try:
            if not (server.fault and server.fault(number, self)):
                time.sleep(server.latency)
                self.send(200, self.completion())
        finally:
            with server.lock:
                server.busy -= 1

    @property
    def prompt(self):
        contents = [message["content"] for message in self.body["messages"]]
        return "\n".join(c if isinstance(c, str) else "".join(part.get("text", "") for part in c) for c in contents)

    def completion(self):
        given, made = self.server.usage or (len(self.prompt) // 4, 3)
        message = {"role": "assistant", "content": self.server.reply(self.prompt)}
        return {
            "id": "chatcmpl-1",
            "object": "chat.completion",
            "created": 1,
            "model": self.body["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
            "usage": {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made},
        }

    def send(self, status, content, headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)
        return True

    def fail(self, status, message="Try again.", code=None, headers=None):
        return self.send(status, {"error": {"message": message, "type": code, "code": code}}, headers)

    def log_message(self, *args):
        pass
