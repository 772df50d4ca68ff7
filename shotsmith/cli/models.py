"""From a command's options to a model, an adapter and a budget."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, Literal

import dspy
from dspy import LMError
from dspy.lm15 import LM15Error

from shotsmith._dspy import resolve
from shotsmith.cli.options import ModelOptions, ProposerOptions, TeacherOptions
from shotsmith.cli.outputs import OutFolder
from shotsmith.cli.task import FileTask
from shotsmith.errors import InputError, require_extra
from shotsmith.models.local import PREFIX, LocalLM
from shotsmith.optimizers.auto.proposer import REPLY_TOKENS
from shotsmith.oracles.estimate import Estimate, dry_runs
from shotsmith.oracles.evaluator import Access
from shotsmith.oracles.progress import logging_only
from shotsmith.oracles.refusals import require_a_cap
from shotsmith.oracles.requests.batches.apis import require_batch_api
from shotsmith.oracles.requests.budget import DEFAULT_CALLS, Budget
from shotsmith.oracles.requests.pricing import FLEX, Prices
from shotsmith.oracles.requests.redaction import without_secrets
from shotsmith.programs.adapters import ADAPTERS
from shotsmith.programs.sampling import has_fixed_temperature
from shotsmith.programs.structure import with_lm

_LOCAL_THREADS = 64  # fuller batches


def make_lm(options: ModelOptions, max_tokens: int | None = None) -> dspy.BaseLM:
    """`max_tokens` is the task's own need, for a user who gave none."""
    model, effort = options.model, options.reasoning_effort
    thinks = has_fixed_temperature(model) or effort not in (None, "none")
    if has_fixed_temperature(model) and options.temperature not in (None, 1) and effort != "none":
        raise InputError(f"{model} takes no temperature but its own. Leave out --temperature.")
    settings: dict[str, Any] = {"temperature": options.temperature if thinks else options.temperature or 0.0}
    if limit := options.max_tokens or (None if thinks else max_tokens):
        settings["max_tokens"] = limit
    if options.flex and model.startswith((PREFIX, "anthropic/")):
        raise InputError(f"{model} has no flex tier. Leave out --flex.")
    if model.startswith(PREFIX):
        if options.api_base:
            raise InputError(f"{model} runs in this process, so --api-base has no use. Name the server's model.")
        if effort:
            raise InputError(f"{model} has no reasoning effort to set. Leave out --reasoning-effort.")
        try:
            return LocalLM(model, chat_template=options.chat_template, **settings)
        except InputError as error:
            raise InputError(f"{error}\nOr name an API's or a server's model with --model.") from None
    if options.chat_template:
        raise InputError(f"{model} is served in its server's own chat template. Leave out --chat-template.")
    if options.api_base:
        if not options.api_base.startswith(("http://", "https://")):
            raise InputError("--api-base must start with http:// or https://, as in http://localhost:8000/v1.")
        model = served_name(model)
        settings |= {"api_base": options.api_base, "model_type": "chat"}
        if re.match(r"https?://[^/]*@", options.api_base):  # DSPy's own client would look up the password as a host
            settings["engine"] = "litellm"
        # Clients insist on a key, and most servers of one's own take any.
        if not os.environ.get(f"{model.partition('/')[0].upper()}_API_KEY"):
            settings["api_key"] = "none"
    elif model.startswith("hosted_vllm/") and not os.environ.get("HOSTED_VLLM_API_BASE"):
        # LiteLLM would send the rows to OpenAI's address.
        raise InputError(f"{model} is on a server of your own. Give its address with --api-base.")
    if options.flex:
        settings["service_tier"] = FLEX
    if options.timeout:
        settings["timeout"] = options.timeout
    if effort:
        settings["reasoning_effort"] = effort
    try:
        lm = dspy.LM(model, **{"engine": options.engine, "cache": False, **settings})
        if lm.supports_reasoning and not options.max_tokens:  # its hidden reasoning needs the room
            return lm.copy(max_tokens=None, temperature=options.temperature)
    except ImportError:
        require_extra(
            f"DSPy's own client cannot reach {model} as given. If that name is right, it", "litellm", "litellm"
        )
        raise
    except (ValueError, LMError) as error:
        raise InputError(f"Cannot use the model {model!r}: {without_secrets(str(error), settings)}") from None
    return lm


def served_name(model: str, provider: str = "openai") -> str:
    """DSPy's name for a model that is reached by this provider's API, unless it names its own."""
    return (
        model
        if not model.startswith(PREFIX) and _names_a_provider(model)
        else f"{provider}/{model.removeprefix(PREFIX)}"
    )


def _names_a_provider(model: str) -> bool:
    """Whether what precedes the slash is a provider, as in openai/gpt-6-luna, or an owner, as in Qwen/Qwen3-8B."""
    if "/" not in model:
        return False
    with contextlib.suppress(LM15Error, ValueError, LMError):
        return bool(resolve(dspy.LM(model)))
    if not find_spec("litellm"):
        return False
    import litellm

    return model.partition("/")[0] in litellm.provider_list


@contextlib.contextmanager
def connected(options: ModelOptions, max_tokens: int | None = None) -> Iterator[Access]:
    """The way to the model, with its adapter in force."""
    name = (options.adapter or ("plain" if options.model.startswith(PREFIX) else "")).lower()
    if name and name not in ADAPTERS:
        raise InputError(f"--adapter is {options.adapter!r}. Choose one of {', '.join(ADAPTERS)}.")
    lm = make_lm(options, max_tokens)
    if options.batch:
        require_batch_api(lm, {})
    prices = {lm.model: _price(options.price)} if options.price else {}
    budget = Budget(calls=options.max_calls, usd=options.max_usd, seconds=options.max_seconds, prices=prices)
    threads = options.threads or (_LOCAL_THREADS if isinstance(lm, LocalLM) else 32)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    adapter = ADAPTERS[name]() if name else dspy.settings.adapter
    # The command prints its reports, which say all that these loggers would.
    quiet = logging_only(logging.ERROR, "shotsmith", "dspy.clients.lm")
    with contextlib.closing(lm), dspy.context(adapter=adapter), quiet, dry_runs(options.dry_run):
        yield Access(lm, budget, options.cache_dir, threads, options.patience, batch=options.batch)


def second_model(options: ModelOptions, max_tokens: int | None, budget: Budget, price_option: str) -> dspy.BaseLM:
    """A model beside `--model`, with its price added to `budget`."""
    with connected(options, max_tokens) as access:
        budget.prices |= access.budget_in_force().prices
    if budget.usd is not None and not Prices(access.lm, budget.prices).known:
        raise InputError(
            f"A dollar cap needs the price of {options.model}, which is not known. Give it in dollars a million "
            f"input and output tokens, as {price_option} 0.15,0.60, or 0,0 for a server of your own."
        )
    return access.lm


def proposing_model(own: ProposerOptions, options: ModelOptions, access: Access) -> dspy.BaseLM | Literal[False] | None:
    """Auto's `proposer`. The options that shape the task's replies do not apply to it."""
    if own.proposer is None or own.proposer.lower() == "none":
        if own.proposer_api_base or own.proposer_price:
            raise InputError("--proposer-api-base and --proposer-price describe --proposer. Name that model too.")
        return None if own.proposer is None else False
    named = _beside(options, own.proposer, own.proposer_api_base, own.proposer_price)
    assert access.budget
    return second_model(
        named, REPLY_TOKENS if own.proposer.startswith(PREFIX) else None, access.budget, "--proposer-price"
    )


def teacher_for(task: FileTask, own: TeacherOptions, options: ModelOptions, access: Access) -> dspy.Module | None:
    """The task's program on the model of `--teacher`, which the task then records."""
    if own.teacher is None:
        if own.teacher_api_base or own.teacher_price:
            raise InputError("--teacher-api-base and --teacher-price describe --teacher. Name that model too.")
        return None
    named = _beside(options, own.teacher, own.teacher_api_base, own.teacher_price)
    assert access.budget
    lm = second_model(named, None, access.budget, "--teacher-price")
    outputs = {name for predictor in task.program.predictors() for name in predictor.signature.output_fields}
    if all(name in row for row in task.rows for name in outputs):
        remedy = "Give --rationale none" if task.spec.rationale else "Give --chain-of-thought"
        options.output.say(f"The rows are whole demos, so the teacher is not asked. {remedy} to have it reason.\n")
        return None
    inherits = named.api_base and not own.teacher_api_base
    options.output.say(f"Teacher: {own.teacher}{', at the address of --api-base' * bool(inherits)}.\n")
    task.spec.teacher = lm.model
    return with_lm(task.program, lm)


def _beside(options: ModelOptions, model: str, address: str | None, price: str | None) -> ModelOptions:
    """A second model is at the first one's address unless it has its own, so that no row goes elsewhere unasked."""
    address = address or (None if model.startswith(PREFIX) else options.api_base)
    return ModelOptions(
        model, None if address == "none" else address, options.engine, timeout=options.timeout, price=price
    )


def may_start(estimate: Estimate, options: ModelOptions, access: Access, folder: OutFolder | None = None) -> bool:
    """The last step before anything is paid for. A dry run prints its estimate here, and may not go on."""
    if options.dry_run:
        options.output.estimate(estimate)
        return False
    if access.budget and not access.is_capped:  # the default cap covers the command's steps together
        require_a_cap(estimate)
        access.budget.calls = DEFAULT_CALLS
    if folder:
        folder.require_writable()
    if options.batch:
        options.output.say("A batch can take 24 hours, and runs on if you stop. The same command then collects it.")
    return True


def _price(text: str) -> tuple[float, float]:
    try:
        given, made = map(float, text.split(","))
    except ValueError:
        raise InputError(
            f"--price is {text!r}. Give dollars a million input and output tokens, as 0.15,0.60."
        ) from None
    return given, made
