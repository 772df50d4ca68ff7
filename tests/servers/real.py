"""Real server processes on loopback, and a task that a 135M model can answer. The reviews are model-labelled."""

import contextlib
import itertools
import socket
import subprocess
import time
from typing import Literal

import dspy
import httpx

CONTEXT = 256
# Under its chat template so small a model talks about the prompt. With none it continues it.
NO_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
ONE_LABEL = {"temperature": 0.0, "max_tokens": 3, "stop": ["\n"]}

_THINGS = ("film", "meal", "hotel", "book", "concert", "coffee")
_OPINIONS = {"good": ("superb", "lovely", "a joy", "not bad"), "bad": ("awful", "dull", "a mess", "not great")}


class Review(dspy.Signature):
    """Judge the review."""

    review: str = dspy.InputField()
    answer: Literal["good", "bad"] = dspy.OutputField()


def review(text, answer):
    return dspy.Example(review=text, answer=answer).with_inputs("review")


def reviews():
    return [
        review(f"The {thing} was {_OPINIONS[answer][index]}.", answer)
        for thing, index, answer in itertools.product(_THINGS, range(4), _OPINIONS)
    ]


class Process:
    """A server on a free port, ready inside a `with` and killed after it. `command` must take --host and --port."""

    def __init__(self, command, log, *, health="/health", env=None):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        self.log, self.env = log, env
        self.url, self.health = f"http://127.0.0.1:{port}/v1", f"http://127.0.0.1:{port}{health}"

    def __enter__(self):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=subprocess.STDOUT, env=self.env)
        try:
            self._wait_until_ready()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *error):
        self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _wait_until_ready(self):
        deadline = time.monotonic() + 180
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if httpx.get(self.health, trust_env=False).is_success:
                    return
            time.sleep(0.2)
        raise RuntimeError(f"{self.command[0]} did not start:\n{self.log.read_text()[-2000:]}")


class LlamaServer(Process):
    def __init__(self, executable, gguf, log):
        settings = ["--ctx-size", CONTEXT, "--parallel", 1, "--threads", 1, "--chat-template", NO_TEMPLATE]
        super().__init__([executable, "--model", gguf, *settings], log)

    @property
    def count(self):
        """Requests taken up, by the server's own log. Its /metrics counts tokens only."""
        return self.log.read_text(errors="replace").count("processing task")
