"""The two batch APIs' formats, over DSPy's own connection.

DSPy's batch calls number the lines by position and speak only Responses. Here a line's id is its cache key, so a
result names its own request, even in a batch whose id was lost.
"""

import json
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

import dspy
from dspy.lm15 import Request

from shotsmith import _dspy
from shotsmith.errors import InputError

_TIMEOUT = 600.0  # for an upload of 200 MB
_CLOCK_SKEW = 600  # seconds
_ANTHROPIC_STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
}

Results = Iterator[tuple[str, int, Any]]
"""The id, HTTP status and body of each line that was run. One that expired is left out."""


class State(NamedTuple):
    ended: bool
    cancelled: bool
    failure: Mapping[str, Any] | None
    """Why the batch was refused as a whole."""
    stated: Mapping[str, Any]


class OpenAIBatches:
    def __init__(self, client: _dspy.Client) -> None:
        self.client = client

    def line(self, key: str, request: Request) -> str:
        path, body = self.client.payload(request)
        return json.dumps({"custom_id": key, "method": "POST", "url": f"/v1{path}", "body": body})

    def create(self, name: str, lines: list[str]) -> str:
        file = ("file", f"{name}.jsonl", "application/jsonl", "".join(f"{line}\n" for line in lines).encode())
        kind, form = _dspy.multipart_form_body(fields=[("purpose", "batch")], files=[file])
        batch = {"input_file_id": self.client.json("/files", form, kind)["id"], "completion_window": "24h"}
        batch |= {"endpoint": json.loads(lines[0])["url"], "metadata": {"shotsmith": name}}
        return self.client.json("/batches", json.dumps(batch).encode())["id"]

    def find(self, name: str, lines: int, created: float) -> list[str]:
        """The ids that a batch may have got, if it was created at all."""
        listed = self.client.json("/batches?limit=100")["data"]
        return [batch["id"] for batch in listed if (batch.get("metadata") or {}).get("shotsmith") == name]

    def state(self, batch_id: str) -> State:
        batch = self.client.json(f"/batches/{quote(batch_id, safe='')}")
        status, errors = batch["status"], (batch.get("errors") or {}).get("data")
        failure = (errors or [{"message": "The batch failed"}])[0] if status == "failed" else None
        return State(status in ("completed", "failed", "expired", "cancelled"), status == "cancelled", failure, batch)

    def results(self, state: State) -> Results:
        for file in filter(None, map(state.stated.get, ("output_file_id", "error_file_id"))):
            for line in self.client.json_lines(f"/files/{quote(file, safe='')}/content"):
                response, error = line.get("response") or {}, line.get("error") or {}
                if response.get("status_code"):
                    yield line["custom_id"], response["status_code"], response.get("body") or {"error": error}
                elif error.get("code") not in ("batch_expired", "batch_cancelled"):
                    yield line["custom_id"], 400 if _is_about_the_request(error) else 500, {"error": error}


def _is_about_the_request(error: Mapping[str, Any]) -> bool:
    """For an error that comes with no status."""
    return any(word in str(error.get("code")) for word in ("invalid", "context", "policy", "filter", "not_found"))


class AnthropicBatches:
    def __init__(self, client: _dspy.Client) -> None:
        self.client = client

    def line(self, key: str, request: Request) -> str:
        return json.dumps({"custom_id": key, "params": self.client.payload(request)[1]})

    def create(self, name: str, lines: list[str]) -> str:
        return self.client.json("/messages/batches", f'{{"requests": [{",".join(lines)}]}}'.encode())["id"]

    def find(self, name: str, lines: int, created: float) -> list[str]:
        """Anthropic keeps no name for a batch, so these are all of that size and age."""
        return [
            batch["id"]
            for batch in self.client.json("/messages/batches?limit=100")["data"]
            if sum(batch["request_counts"].values()) == lines
            and abs(datetime.fromisoformat(batch["created_at"]).timestamp() - created) < _TIMEOUT + _CLOCK_SKEW
        ]

    def state(self, batch_id: str) -> State:
        batch = self.client.json(f"/messages/batches/{quote(batch_id, safe='')}")
        return State(batch["processing_status"] == "ended", bool(batch.get("cancel_initiated_at")), None, batch)

    def results(self, state: State) -> Results:
        url = state.stated.get("results_url") or ""
        if urlsplit(url)[:2] != urlsplit(self.client.base_url)[:2]:  # a gateway's key is not for its upstream
            url = f"/messages/batches/{quote(state.stated['id'], safe='')}/results"
        for line in self.client.json_lines(url):
            result = line["result"]
            if result["type"] == "succeeded":
                yield line["custom_id"], 200, result["message"]
            elif result["type"] == "errored":
                error = result["error"].get("error", result["error"])
                yield line["custom_id"], _ANTHROPIC_STATUSES.get(error.get("type"), 500), {"error": error}


BatchAPI = OpenAIBatches | AnthropicBatches
_APIS: dict[str, type[BatchAPI]] = {
    "openai": OpenAIBatches,
    "openai-chat": OpenAIBatches,
    "anthropic": AnthropicBatches,
}


def batch_api(lm: dspy.BaseLM, request: Request, options: Mapping[str, Any]) -> BatchAPI | None:
    """The one that can take this request, if any can."""
    engine = _dspy.native_client(lm, request, {**options, "timeout": _TIMEOUT}) if isinstance(lm.engine, str) else None
    api = engine and _APIS.get(_dspy.resolve(lm).provider)
    return api(_dspy.Client(engine, request)) if api else None


def takes_batches(lm: dspy.BaseLM, config: dict[str, Any]) -> bool:
    """Whether a predictor with this `config` can reach `lm` by batch."""
    return batch_api(lm, _dspy.build_request(lm, "?", config), config) is not None


def require_batch_api(lm: dspy.BaseLM, config: dict[str, Any]) -> None:
    if not takes_batches(lm, config):
        raise InputError(
            f"{lm.model} cannot be reached by batch. That takes an openai/ or anthropic/ model on DSPy's own client, "
            "with no setting that needs LiteLLM, such as extra_headers. Leave out batch (--batch)."
        )
    if tier := {**lm.kwargs, **config}.get("service_tier"):
        raise InputError(f"A batch has no service tier, and {lm.model} asks for {tier!r}. Leave out one of the two.")
