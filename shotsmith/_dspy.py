"""Every use of DSPy's internals. `tests/test_dspy.py` states what we rely on, to check a new DSPy against."""

# ruff: noqa: F401 (the imports are here for other modules to take)

import asyncio
import copy
import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import dspy
from dspy._vendor.lm15.providers import AnthropicLM, OpenAIChatLM
from dspy._vendor.lm15.providers.base import HttpResponse
from dspy._vendor.lm15.providers.common import multipart_form_body
from dspy._vendor.lm15.serde import response_from_dict, response_to_dict
from dspy._vendor.lm15.types import EFFORT_THINKING_BUDGETS
from dspy.adapters.base import Prompt, prompt_to_openai_messages, user_message
from dspy.adapters.utils import _get_adapter as adapter_in_force
from dspy.adapters.utils import apply_output_field_defaults, format_field_value, parse_value, serialize_for_json
from dspy.clients import base_lm, execution, requests
from dspy.clients._http import finite_seconds, retry_after_seconds
from dspy.clients.backend_selection import resolve
from dspy.clients.call_context import adapter_fallback_scope as stream_progress
from dspy.clients.call_result import CallResult, combine
from dspy.clients.costs import estimate_cost
from dspy.clients.engines.lm15_engine import LM15Engine
from dspy.clients.errors import error_boundary
from dspy.clients.execution import PreparedCall
from dspy.clients.execution import _cached as cached_result
from dspy.clients.execution import _store as cache_result
from dspy.clients.lm15_boundary import repair_tool_arguments
from dspy.clients.model_metadata import model_info, rate
from dspy.clients.requests import build_request, generation_options
from dspy.dsp.utils.settings import thread_local_overrides
from dspy.lm15 import Config, LM15Error, Request, Response
from dspy.predict.predict import serialize_object
from dspy.utils.callback import BaseCallback, register_callback, unregister_callback
from dspy.utils.exceptions import is_retryable_lm_error
from dspy.utils.json_utils import dumps

if TYPE_CHECKING:  # DSPy ships no types, and under an untyped base a checker would pass any misspelt setting
    Teleprompter = object
else:

    class Teleprompter(dspy.teleprompt.Teleprompter):
        """MLflow wraps `compile` in DSPy's direct subclasses, if they are imported by then. Ours record themselves."""


execute, aexecute = execution.execute, execution.aexecute
"""DSPy's own way from a call to its result: its cache, its retries and the engine."""

# Keys of a field's `json_schema_extra`, attributes of a module and of an example, and a key of an LM's state.
FIELD_SIDE, RENAMED_FROM, OWN_RATIONALE = "__dspy_field_type", "__dspy_reasoning_field", "__dspy_reasoning_fallback"
COMPILED, INPUT_KEYS, LM_CLASS = "_compiled", "_input_keys", "_dspy_lm_class"

_SETTING = "shotsmith_scope"


def intercept(
    function: Callable[[dspy.BaseLM, PreparedCall], CallResult],
    coroutine: Callable[[dspy.BaseLM, PreparedCall], Awaitable[CallResult]],
) -> bool:
    """Put these in the place of `execute` and `aexecute`, which every LM looks up anew for each call.

    It is done only the first time, so that whoever has wrapped them since keeps their place. Returns whether it was.
    """
    if first := execution.execute is execute:
        execution.execute, execution.aexecute = function, coroutine
    return first


def without_retries(lm: dspy.BaseLM) -> dspy.BaseLM:
    lm = copy.copy(lm)
    lm.num_retries = 0
    return lm


def send(lm: dspy.BaseLM, call: PreparedCall) -> Response:
    """Exactly one request. It is `execute` less the cache, the retries and the pricing, a seventh of a call's CPU."""
    if lm.engine is None:
        return asyncio.run(asend(lm, call))
    (engine, provider), results = execution._engine(lm, call, False), list[CallResult]()
    try:
        with error_boundary(lm.model, provider=provider, unexpected=True):
            execution._attempt(lm, call, engine, provider, execution._Attempt(), results)
    except BaseException as error:
        execution._account_failed_call(lm, results, error)
        raise
    return results[0].responses[0]


async def asend(lm: dspy.BaseLM, call: PreparedCall) -> Response:
    return (await aexecute(without_retries(lm), replace(call, cache=False, n=1))).responses[0]


def native_client(lm: dspy.BaseLM, request: Request, options: dict[str, Any]) -> LM15Engine | None:
    """DSPy's own client, if that is what would send this request."""
    engine, _ = execution._engine(lm, PreparedCall(request, None, options, False, None, 1, False), False)
    return engine if isinstance(engine, LM15Engine) else None


class Client:
    """DSPy's connection to a provider, with its key and its errors, for what DSPy itself does not send."""

    def __init__(self, engine: LM15Engine, request: Request) -> None:
        self._engine, self._request = engine, request

    @property
    def account(self) -> LM15Engine:
        """The same for requests that go to one model under one key."""
        return self._engine

    @property
    def base_url(self) -> str:
        return self._engine._target(self._request)[0].base_url.rstrip("/")

    def payload(self, request: Request) -> tuple[str, dict[str, Any]]:
        """The path and the body that the request would be sent with."""
        with error_boundary(request.model):
            provider, routed = self._engine._target(request)
            sent, _ = provider._build(routed, stream=False)
        body = {name: value for name, value in json.loads(sent.body).items() if name != "stream"}
        return sent.url.removeprefix(self.base_url), body

    def response(self, request: Request, status: int, body: Any) -> Response:
        """What DSPy would make of this reply to the request, or raise."""
        provider, routed = self._engine._target(request)
        resp = HttpResponse(status, "", [], json.dumps(body).encode())  # `Failure` looks for it by this name
        with error_boundary(request.model, unexpected=True):
            if status >= 400:
                raise provider._http_error(resp)
            response = provider._finish_response(routed, provider.parse_response(routed, resp), provider.plan(routed))
            return repair_tool_arguments(response)

    def json(self, path: str, body: bytes | None = None, content_type: str = "application/json") -> Any:
        """POST the body, or without one GET."""
        with error_boundary(self._request.model, unexpected=True):
            return json.loads(self._exchange(path, body, content_type))

    def json_lines(self, path: str) -> list[Any]:
        with error_boundary(self._request.model, unexpected=True):
            return [json.loads(line) for line in self._exchange(path).splitlines() if line.strip()]

    def _exchange(self, path: str, body: bytes | None = None, content_type: str = "application/json") -> bytes:
        provider, url = self._engine._target(self._request)[0], self.base_url + path if path[0] == "/" else path
        headers = {name.lower(): value for name, value in provider._headers().items()} | {"content-type": content_type}
        resp = provider._send(provider._emit(method="POST" if body else "GET", url=url, headers=headers, body=body))
        if resp.status >= 400:
            raise provider._http_error(resp)
        return resp.body


def with_explicit_caching(config: Config) -> Config:
    """Tell OpenAI to write only what is marked. DSPy does so for names such as gpt-5.6, and misses gpt-6-luna."""
    requests._CANONICAL_EXTENSION_KEYS |= {"prompt_cache_options"}  # or the request would be handed to LiteLLM
    return replace(config, extensions={**(config.extensions or {}), "prompt_cache_options": {"mode": "explicit"}})


def rewriting_requests(lm: dspy.BaseLM, rewrite: Callable[[Request, dict[str, Any]], Request]) -> dspy.BaseLM:
    """The same LM, with its history and connections, except that what an adapter builds for it is rewritten."""
    proxy = copy.copy(lm)
    proxy._build_adapter_request = lambda prompt, options: rewrite(build_request(lm, prompt, options), options or {})
    return proxy


def body_writer(lm: dspy.BaseLM, *, anthropic: bool) -> Callable[[Request], dict[str, Any]]:
    """From a request to its body for Messages or Chat Completions, as DSPy's own client writes it. Nothing is sent."""
    client, compat = AnthropicLM if anthropic else OpenAIChatLM, None
    with suppress(LM15Error):  # a provider that only LiteLLM knows
        if (route := resolve(lm)).adapter == client.__name__:
            compat = route.compat
    writer, model = client(api_key="none", compat=compat), lm.model.split("/", 1)[-1]
    return lambda request: json.loads(writer.build_request(replace(request, model=model), False).body)


def result_of(
    lm: dspy.BaseLM, call: PreparedCall, responses: Sequence[Response], usd: float | None = None
) -> CallResult:
    """What `execute` would return for these responses, one for each of the call's completions."""
    logprobs = call.request.config.logprobs is not None
    results = [CallResult.native(response, model_type=lm.model_type, logprobs=logprobs) for response in responses]
    result = results[0] if len(results) == 1 else combine(results, model_type=lm.model_type)
    result.cost = usd
    return result


def connection_id(lm: dspy.BaseLM) -> int:
    """The same for an LM and for what its `copy` returns."""
    return id(lm._engine_store if isinstance(lm, dspy.LM) else lm.engine or lm.async_engine)


def inherited() -> Any:
    """The innermost value given to `handing_down`, or None."""
    return thread_local_overrides.get().get(_SETTING)


@contextmanager
def handing_down(value: Any) -> Iterator[None]:
    """Make a value follow the code inside as `dspy.context` does, to DSPy's own threads too.

    `dspy.context` itself would also freeze the global settings, and so hide a later `dspy.configure`.
    """
    token = thread_local_overrides.set({**thread_local_overrides.get(), _SETTING: value})
    try:
        yield
    finally:
        thread_local_overrides.reset(token)


def history_length() -> int:
    return len(base_lm.GLOBAL_HISTORY)


def trim_history(start: int, keep: int) -> None:
    """Of the entries of `dspy.inspect_history` from `start` on, forget all but the last `keep`."""
    del base_lm.GLOBAL_HISTORY[start:-keep]


def asked_signature(
    adapter: dspy.Adapter, lm: dspy.BaseLM, config: dict[str, Any], signature: Any, inputs: dict[str, Any]
) -> Any:
    """The signature that the prompt is written for, less what the model does natively. It may add to `config`."""
    return adapter._call_preprocess(lm, config, signature, inputs)


class Adapter(dspy.Adapter):
    """One whose own `prepare(lm, config, signature)` stands for the step that `asked_signature` takes."""

    def _call_preprocess(self, lm: dspy.BaseLM, lm_kwargs: dict[str, Any], signature: Any, inputs: Any) -> Any:
        self.prepare(lm, lm_kwargs, signature)
        return signature


def parse_response(adapter: dspy.Adapter, asked: Any, signature: Any, response: Response) -> list[dict[str, Any]]:
    return adapter._call_postprocess(asked, signature, [response])
