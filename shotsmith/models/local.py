"""`LocalLM`: a Hugging Face model in this process, as a `dspy.LM`."""

import asyncio
import itertools
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import dspy
from dspy.lm15 import Request, Response

from shotsmith._dspy import LM_CLASS
from shotsmith.errors import InputError, ModelError, require_extra
from shotsmith.models.checkpoint import Checkpoint

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PREFIX = "local/"

# DSPy keeps a call's rollout id from the engine, and sampling needs it. Each request of a call takes the next name.
_samples: ContextVar[Iterator[str]] = ContextVar("samples", default=itertools.repeat(""))  # noqa: B039


class _EngineBase:
    supported_params = frozenset({"temperature", "max_tokens", "top_p", "top_k", "stop", "seed"})

    chat_template = False

    def __init__(self, checkpoint: Checkpoint, chat_template: bool) -> None:
        self.checkpoint, self.chat_template = checkpoint, chat_template

    def _submit(self, request: Request) -> "Future[Response]":
        return self.checkpoint.load().submit(request, next(_samples.get()), self.chat_template)


class _Engine(_EngineBase):
    def complete(self, request: Request) -> Response:
        future = self._submit(request)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, the work stops.


class _AsyncEngine(_EngineBase):
    async def complete(self, request: Request) -> Response:
        await asyncio.to_thread(self.checkpoint.load)
        return await asyncio.wrap_future(self._submit(request))


class LocalLM(dspy.LM):
    """A causal language model on CUDA, MPS or the CPU, which needs no key and no server.

    Concurrent requests are batched, and a prefix that prompts share is computed once. Under `PlainAdapter` a `Literal`,
    `bool` or `Enum` output is scored instead of generated, and `prediction.logprobs` holds, for each such field, every
    label's probability. The weights load on the first request, and are freed with the last LM that uses them.

    Args:
        model: A Hugging Face id or a folder, with or without `local/` before it.
        device: A torch device. By default CUDA or MPS where present.
        dtype: "bfloat16", "float16" or "float32". By default bfloat16 where the hardware has it, else float32.
        chat_template: Put `PlainAdapter`'s prompt in the model's chat template, as other adapters' always are.
        temperature: Above 0, samples are drawn from the request, its `seed` and the call's `rollout_id` alone.
        cache: DSPy's own cache. It is off because its key cannot tell when a folder's weights are rewritten.
    """

    def __init__(
        self,
        model: str | Path = DEFAULT_MODEL,
        *,
        device: str | None = None,
        dtype: str | None = None,
        chat_template: bool = False,
        temperature: float | None = 0.0,
        max_tokens: int | None = 256,
        cache: bool = False,
        **kwargs: Any,
    ) -> None:
        source = str(model).removeprefix(PREFIX)
        if not source:
            raise InputError(
                f"The local model has no name. Give a Hugging Face id, such as {DEFAULT_MODEL}, or a folder."
            )
        require_extra(f"The local model {source}", "local", "torch", "transformers")
        self._checkpoint = Checkpoint(source, device and str(device), dtype and str(dtype).removeprefix("torch."))
        kwargs.setdefault("model_type", "chat")
        # The name is set afterwards, or DSPy would take a folder called "o1" for OpenAI's model.
        super().__init__(
            PREFIX + "model",
            temperature=temperature,
            max_tokens=max_tokens,
            cache=cache,
            engine=_Engine(self._checkpoint, chat_template),
            async_engine=_AsyncEngine(self._checkpoint, chat_template),
            **kwargs,
        )
        self.model = PREFIX + source

    @property
    def checkpoint(self) -> Checkpoint:
        return self._checkpoint

    @property
    def source(self) -> str:
        """The Hugging Face id or the folder."""
        return self._checkpoint.source

    @property
    def chat_template(self) -> bool:
        return self.engine.chat_template

    @property
    def template_settings(self) -> list[str]:
        """What is set in the model's chat template: thinking is off, and the date is fixed."""
        return self._checkpoint.vocabulary.template_settings

    @property
    def fingerprint(self) -> str:
        """Names the weights (the hub commit, or the sizes and times of a folder's files) and how they are run."""
        return self._checkpoint.fingerprint + "-chat" * self.chat_template

    @property
    def context_length(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._checkpoint.context_length

    def load(self) -> None:
        """Load the weights now, or raise `ModelError`."""
        if self.chat_template and not self._checkpoint.vocabulary.tokenizer.chat_template:
            raise ModelError(f"{self.source} has no chat template. Leave out chat_template, or use an instruct model.")
        self._checkpoint.load()

    def __call__(self, prompt: Request | str | None = None, *, rollout_id: Any = None, **options: Any) -> Any:
        with self._sampling(rollout_id):
            return super().__call__(prompt, rollout_id=rollout_id, **options)

    async def acall(self, prompt: Request | str | None = None, *, rollout_id: Any = None, **options: Any) -> Any:
        with self._sampling(rollout_id):
            return await super().acall(prompt, rollout_id=rollout_id, **options)

    @contextmanager
    def _sampling(self, rollout_id: Any) -> Iterator[None]:
        rollout = self.kwargs.get("rollout_id") if rollout_id is None else rollout_id
        previous = _samples.set(repr((rollout, index)) for index in itertools.count())
        try:
            yield
        except dspy.LMUnexpectedError as error:  # DSPy wraps what the engine raises, such as weights that do not load
            if isinstance(error.__cause__, ModelError):
                raise error.__cause__ from None
            raise
        finally:
            _samples.reset(previous)

    def copy(self, **kwargs: Any) -> "LocalLM":
        if fixed := sorted(kwargs.keys() & {"model", "device", "dtype", "chat_template"}):
            raise InputError(
                f"A copy is the same model as its LocalLM, so `{fixed[0]}` cannot change. Make a new LocalLM."
            )
        return super().copy(**kwargs)

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords that run another model in the same way."""
        own = {"device": self._checkpoint.device, "dtype": self._checkpoint.dtype, "chat_template": self.chat_template}
        return {**own, "cache": self.cache, "num_retries": self.num_retries, **self.kwargs}

    def dump_state(self) -> dict[str, Any]:
        return {LM_CLASS: f"{LocalLM.__module__}.{LocalLM.__qualname__}", "model": self.model, **self.settings}
