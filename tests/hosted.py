"""A scripted stand-in for OpenAI's and Anthropic's APIs: their published formats, prompt caches, batches and prices.

It keeps its own bill, with prices typed in from the providers' lists. It is no evidence of how the real ones behave.
"""

import email
import json
import random
import re
import threading
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler

import dspy
import scripted

GPT, OLD_GPT, CLAUDE = "openai/gpt-6-luna", "openai/gpt-4o-mini", "anthropic/claude-haiku-5-5"
# Dollars a million tokens for input, output, cache writes and cache reads, and the shortest prefix that is cached.
PRICES = {
    "gpt-6-luna": (0.10, 0.50, 0.125, 0.01, 1024),
    "gpt-4o-mini": (0.15, 0.60, 0.15, 0.075, 10**9),
    "claude-haiku-5-5": (0.10, 0.50, 0.125, 0.01, 512),
    "claude-haiku-4-5": (1.00, 5.00, 1.25, 0.10, 4096),
}
MARKS = ("cache_control", "prompt_cache_breakpoint")
_ERROR_TYPES = {400: "invalid_request_error", 401: "authentication_error", 429: "rate_limit_error", 500: "api_error"}


def long_rows(count, words, start=0):
    """Each has about `words` tokens, by the server's count and by ours."""
    rows = scripted.make_rows(count, start)
    return [row.copy(question=row.question + " the" * words).with_inputs("question") for row in rows]


def blocks(body):
    """The prompt's pieces of text in order, each with whether a mark ends it."""
    contents = [body.get("system") or body.get("instructions") or []]
    contents += [message["content"] for message in body.get("messages") or body["input"]]
    parts = [part for each in contents for part in ([{"text": each}] if isinstance(each, str) else each)]
    return [(part["text"], any(mark in part for mark in MARKS)) for part in parts]


def prompt_of(body):
    return "\n".join(text for text, _ in blocks(body))


def is_marked(body):
    return any(marked for _, marked in blocks(body))


def error(status, message="Try again.", code=None):
    return status, {"type": "error", "error": {"type": _ERROR_TYPES[status], "message": message, "code": code}}


@dataclass
class Batch:
    id: str
    path: str
    lines: dict
    metadata: dict | None = None
    created: float = field(default_factory=time.time)
    ending: str | None = None
    failure: str | None = None
    results: list = field(default_factory=list)


class Provider(scripted.Server):
    """A batch is worked on when it is first asked after, unless `held` is set.

    `line_fault(body, attempt)` may give "expired", "canceled", "missing" or an `error(...)` in place of a reply.
    `fault(number, handler)` sees every HTTP request first. `most_queued` lines may wait at once.
    """

    def __init__(self, reply=scripted.learner, *, line_fault=None, most_queued=10**9, **settings):
        super().__init__(reply, **settings)
        self.RequestHandlerClass = _Handler
        self.line_fault, self.most_queued, self.held = line_fault, most_queued, False
        self.usd, self.paid_for, self.waits, self.requests = 0.0, [], 0, 0
        self.list_usd = 0.0  # the same requests with no cache and no discount
        self.batches, self.files, self.cached, self.attempts = {}, {}, set(), {}
        self.lock = threading.RLock()

    def lm(self, model=GPT, **settings):
        return super().lm(model, **{"model_type": "auto", "cache": False, **settings})

    @property
    def lines(self):
        return [body for batch in self.batches.values() for body in batch.lines.values()]

    def complete(self, path, body, *, batched=False):
        given, made, write, read, least = PRICES[body["model"]]
        pieces, prompt = blocks(body), prompt_of(body)
        if body["model"] == "gpt-6-luna" and "prompt_cache_options" not in body:
            pieces[-1] = (pieces[-1][0], True)  # the whole prompt is written unless the mode is explicit
        ends = ["\n".join(text for text, _ in pieces[: i + 1]) for i, (_, marked) in enumerate(pieces) if marked]
        ends = [prefix for prefix in ends if len(prefix) // 4 >= least]
        hit = max((len(prefix) // 4 for prefix in ends if prefix in self.cached), default=0)
        tokens, written = len(prompt) // 4, max((len(prefix) // 4 for prefix in ends), default=0) - hit
        time.sleep(0 if batched else self.latency)  # what a request writes can be read only once it is answered
        limit = next((body[key] for key in body if re.fullmatch("max_.*tokens", key)), 10**9)
        whole = self.reply(prompt)
        text, cut = whole[: 4 * limit], len(whole) > 4 * limit
        output = limit if cut else len(text) // 4 + 1
        usd = ((tokens - hit - written) * given + written * write + hit * read + output * made) / 1e6
        with self.lock:
            self.cached.update(ends)
            self.usd += usd / 2 if batched or body.get("service_tier") == "flex" else usd
            self.list_usd += (tokens * given + output * made) / 1e6
            self.paid_for.append(prompt)
        return _completion(path, body, text, cut, (tokens, output, written, hit))

    def create(self, path, lines, metadata=None):
        assert len(dict(lines)) == len(lines) and all(re.fullmatch(r"[\w-]{1,64}", name) for name, _ in lines)
        waiting = sum(len(batch.lines) for batch in self.batches.values() if not batch.ending)
        batch = Batch(f"batch_{len(self.batches)}", path, dict(lines), metadata)
        if waiting + len(lines) > self.most_queued:
            batch.ending, batch.failure = "failed", "token_limit_exceeded"
        self.waits += not waiting
        self.batches[batch.id] = batch
        return batch

    def work_on(self, batch):
        if batch.ending or self.held:
            return
        for name, body in batch.lines.items():
            attempt = self.attempts[prompt_of(body)] = self.attempts.get(prompt_of(body), 0) + 1
            fault = self.line_fault and self.line_fault(body, attempt)
            if fault != "missing":
                batch.results.append((name, fault or (200, self.complete(batch.path, body, batched=True))))
        random.Random(0).shuffle(batch.results)
        batch.ending = "expired" if any(result == "expired" for _, result in batch.results) else "completed"

    def cancel(self, batch):
        batch.results, batch.ending = [(name, "canceled") for name in batch.lines], "cancelled"


def _completion(path, body, text, cut, usage):
    tokens, output, written, hit = usage
    reply, details = {"id": "reply_1", "model": body["model"]}, {"cached_tokens": hit, "cache_write_tokens": written}
    if path == "/v1/messages":
        usage = {"input_tokens": tokens - written - hit, "output_tokens": output}
        usage |= {"cache_creation_input_tokens": written, "cache_read_input_tokens": hit}
        reply |= {"type": "message", "role": "assistant", "content": [{"type": "text", "text": text}]}
        return reply | {"stop_reason": "max_tokens" if cut else "end_turn", "usage": usage}
    reply["service_tier"] = body.get("service_tier", "default")
    if path == "/v1/chat/completions":
        usage = {"prompt_tokens": tokens, "completion_tokens": output, "prompt_tokens_details": details}
        message = {"role": "assistant", "content": text}
        choice = {"index": 0, "message": message, "finish_reason": "length" if cut else "stop"}
        return reply | {"object": "chat.completion", "created": 1, "choices": [choice], "usage": usage}
    content = [{"type": "output_text", "text": text, "annotations": []}]
    message = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content}
    reply |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}} if cut else {}
    usage = {"input_tokens": tokens, "output_tokens": output, "input_tokens_details": details}
    return {"object": "response", "created_at": 1, "status": "completed", "output": [message], "usage": usage} | reply


def _succeeded(result):
    return not isinstance(result, str) and result[0] == 200


def _jsonl(lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    send, fail, log_message = scripted._Handler.send, scripted._Handler.fail, scripted._Handler.log_message

    def do_GET(self):
        self.data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests += 1
        if not (self.server.fault and self.server.fault(self.server.requests, self)):
            self.send(*self.answer())

    do_POST = do_GET

    def answer(self):
        server, path = self.server, self.path.partition("?")[0]
        if not (self.headers.get("Authorization") or self.headers.get("x-api-key")):
            return error(401, "No key.")
        if path in ("/v1/messages", "/v1/responses", "/v1/chat/completions"):
            server.bodies.append(body := json.loads(self.data))
            return 200, server.complete(path, body)
        with server.lock:
            try:
                _, _, *words = path.split("/")
                return 200, self.anthropic(*words[2:]) if words[0] == "messages" else self.openai(*words)
            except KeyError:
                return 404, {"error": {"type": "not_found_error", "message": "No such object."}}

    def openai(self, kind, name=None, action=None):
        server = self.server
        if kind == "files" and name:
            return server.files[name]
        if kind == "files":
            form = email.message_from_bytes(
                f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode() + self.data
            )
            fields = {part.get_param("name", header="content-disposition"): part for part in form.get_payload()}
            assert fields["purpose"].get_payload() == "batch" and fields["file"].get_filename().endswith(".jsonl")
            server.files[name := f"file-{len(server.files)}"] = data = fields["file"].get_payload(decode=True)
            about = {"filename": fields["file"].get_filename(), "purpose": "batch", "status": "processed"}
            return {"id": name, "object": "file", "bytes": len(data), "created_at": 1, **about}
        if name:
            (server.cancel if action else server.work_on)(server.batches[name])
            return self.openai_batch(server.batches[name])
        if self.command == "GET":
            listed = list(map(self.openai_batch, server.batches.values()))[::-1]
            return {"object": "list", "data": listed, "has_more": False}
        asked = json.loads(self.data)
        lines = list(map(json.loads, server.files[asked["input_file_id"]].splitlines()))
        assert asked["completion_window"] == "24h" and len({line["body"]["model"] for line in lines}) == 1
        assert all((line["method"], line["url"]) == ("POST", asked["endpoint"]) for line in lines)
        lines = [(line["custom_id"], line["body"]) for line in lines]
        return self.openai_batch(server.create(asked["endpoint"], lines, asked.get("metadata")))

    def openai_batch(self, batch):
        def line(name, result):
            if isinstance(result, str):
                code = "batch_expired" if result == "expired" else "batch_cancelled"
                return {"id": "req", "custom_id": name, "response": None, "error": {"code": code, "message": "Late."}}
            response = {"status_code": result[0], "request_id": "req", "body": result[1]}
            return {"id": "req", "custom_id": name, "response": response, "error": None}

        good = sum(_succeeded(result) for _, result in batch.results)
        counts = {"total": len(batch.lines), "completed": good, "failed": len(batch.results) - good}
        state = {"id": batch.id, "object": "batch", "endpoint": batch.path, "input_file_id": "file-0"}
        state |= {"completion_window": "24h", "created_at": int(batch.created), "metadata": batch.metadata}
        for kind in ("output", "error"):
            lines = [line(*each) for each in batch.results if _succeeded(each[1]) == (kind == "output")]
            state[f"{kind}_file_id"] = f"file-{kind}-{batch.id}" if lines else None
            self.server.files[f"file-{kind}-{batch.id}"] = _jsonl(lines)
        errors = batch.failure and {"object": "list", "data": [{"code": batch.failure, "message": "It was refused."}]}
        return state | {"status": batch.ending or "in_progress", "request_counts": counts, "errors": errors}

    def anthropic(self, name=None, action=None):
        server = self.server
        assert self.headers["anthropic-version"]
        if action == "results":
            return _jsonl({"custom_id": id_, "result": _result(each)} for id_, each in server.batches[name].results)
        if name:
            server.work_on(server.batches[name])
            return self.anthropic_batch(server.batches[name])
        if self.command == "GET":
            return {"data": list(map(self.anthropic_batch, server.batches.values()))[::-1], "has_more": False}
        lines = [(line["custom_id"], line["params"]) for line in json.loads(self.data)["requests"]]
        return self.anthropic_batch(server.create("/v1/messages", lines))

    def anthropic_batch(self, batch):
        kinds, created = (
            [_result(each)["type"] for _, each in batch.results],
            datetime.fromtimestamp(batch.created, UTC),
        )
        counts = {kind: kinds.count(kind) for kind in ("succeeded", "errored", "canceled", "expired")}
        return {
            "id": batch.id,
            "type": "message_batch",
            "processing_status": "ended" if batch.ending else "in_progress",
            "request_counts": {"processing": len(batch.lines) - len(kinds), **counts},
            "created_at": created.isoformat(),
            "cancel_initiated_at": created.isoformat() if batch.ending == "cancelled" else None,
            "results_url": batch.ending and f"{self.server.url}/messages/batches/{batch.id}/results",
        }


def _result(result):
    if isinstance(result, str):
        return {"type": result}
    return {"type": "succeeded", "message": result[1]} if result[0] == 200 else {"type": "errored", "error": result[1]}


def with_demos(demos):
    program = dspy.Predict(scripted.Colour)
    program.demos = demos
    return program
