"""One model at one address: how it is named in the cache."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import dspy

from shotsmith.models.local import LocalLM
from shotsmith.oracles.requests.redaction import address_without_keys, names_a_key
from shotsmith.programs.adapter_wrapper import current_adapter
from shotsmith.programs.plain_adapter import PlainAdapter

_ADDRESS_SETTINGS = ("api_base", "base_url", "api_version", "custom_llm_provider")
_TRACING = re.compile(
    r"trace(?!r)|span|baggage|\bb3\b|(request|correlation|session|run|call|user)[-_]?id|idempotency|user-agent|referer"
    r"|x-title|timestamp|\bdate\b|stainless|datadog|langfuse|helicone-(property|session)|metadata|\btags\b",
    re.IGNORECASE,
)
# What a cloud's client reads from the environment, by the start of the model's name.
_CLOUD_VARIABLES = {
    ("bedrock", "sagemaker"): ("AWS_REGION_NAME", "AWS_REGION", "AWS_DEFAULT_REGION", "AWS_BEDROCK_RUNTIME_ENDPOINT"),
    ("vertex",): ("VERTEXAI_PROJECT", "VERTEXAI_LOCATION", "GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION"),
    ("azure",): ("AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_RESOURCE"),
}


def identity(lm: dspy.BaseLM, options: dict[str, Any] | None = None) -> tuple[str, ...]:
    """Everything outside a request that decides who answers it. Keys are left out: a new key is the same model."""
    if isinstance(lm, LocalLM) and not isinstance(current_adapter(), PlainAdapter):
        return lm.model, lm.fingerprint, *lm.template_settings
    if fingerprint := getattr(lm, "fingerprint", None):
        return lm.model, fingerprint
    if not isinstance(lm.engine, str):
        engine = lm.engine or lm.async_engine
        return lm.model, type(engine).__qualname__, repr(engine.dump_state()) if hasattr(engine, "dump_state") else ""
    settings = {**lm.kwargs, **(options or {})}
    address = [str(settings[name]).rstrip("/") for name in _ADDRESS_SETTINGS if settings.get(name)]
    if not (settings.get("api_base") or settings.get("base_url")):
        provider = lm.model.partition("/")[0].upper() if "/" in lm.model else "OPENAI"
        address.append(os.environ.get(f"{provider}_API_BASE") or os.environ.get(f"{provider}_BASE_URL") or "")
    return lm.model, lm.model_type, *map(address_without_keys, address), *sorted(_routing(lm.model, settings))


def without_keys(request: dict[str, Any]) -> dict[str, Any]:
    """The request's JSON, less the credentials that travel in its provider's options or its `extra_body`."""
    config = request.get("config", {})
    if not (options := config.get("extensions")):
        return request
    options = {name: value for name, value in options.items() if not names_a_key(name)}
    if isinstance(body := options.get("extra_body"), dict):
        options["extra_body"] = {name: value for name, value in body.items() if not names_a_key(name)}
    return {**request, "config": {**config, "extensions": options}}


def _routing(model: str, settings: Mapping[str, Any]) -> Iterator[str]:
    """The client's other settings that may choose the model. `extra_body` and the like are part of the request."""
    for group in ("headers", "extra_headers", "extra_query"):
        for name, value in (settings.get(group) or {}).items():
            if not (names_a_key(name) or _TRACING.search(name)):
                yield f"?{name}={value}" if group == "extra_query" else f"{name.lower()}: {value}"
    yield from (f"{name}={settings[name]}" for name in ("organization", "project") if settings.get(name))
    for prefixes, names in _CLOUD_VARIABLES.items():
        if model.startswith(prefixes):
            yield from (f"{name}={os.environ[name]}" for name in names if os.environ.get(name))
