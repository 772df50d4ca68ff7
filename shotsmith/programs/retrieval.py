"""Picking demos from a pool for each query."""

import asyncio
import hashlib
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

import dspy
import numpy as np
import pydantic

from shotsmith.errors import InputError
from shotsmith.models.encoder import DEFAULT_ENCODER, Embedder, encode_cached, encode_query
from shotsmith.programs.content import content_key, demo_tokens, text_of
from shotsmith.programs.demos import Demo, restored
from shotsmith.programs.plan_parts import PlanPart, set_part
from shotsmith.programs.stored import Stored
from shotsmith.storage import PathLike

Method = Literal["similar", "diverse", "random", "entropy", "inter_prompt"]
METHODS: tuple[Method, ...] = get_args(Method)
EMBEDDING_METHODS = ("similar", "diverse")
STATE_KEY = "shotsmith_retrieval"
_SHORTLIST = 256  # nearest rows among which "diverse" chooses, so that a query's cost does not grow with k x pool


class Retrieval(Stored, frozen=True):
    """How one predictor gets its demos. For "entropy" and "inter_prompt" the pool is in order of rank."""

    method: Method
    k: pydantic.PositiveInt
    inputs: list[str]
    embedder: Embedder | None
    """A function cannot be stored, so it is None after loading."""
    redundancy: float = 1.0
    """For "diverse", the weight of likeness to the demos already chosen against likeness to the query."""
    max_demo_tokens: int | None = None
    seed: int = 0
    sets: pydantic.PositiveInt | None = None
    """For "random", how many sets the queries share, and with them their prompts' prefixes. None gives each its own."""
    after_static: bool = False
    """Whether the demos picked follow the predictor's static ones, and do not replace them."""
    pool: list[Demo] = pydantic.Field(min_length=1)

    @pydantic.field_serializer("embedder", when_used="json")
    def _embedder_name(self, embedder: Embedder | None) -> str | None:
        return embedder if isinstance(embedder, str) else None

    def usable_embedder(self) -> Embedder:
        if self.embedder is None and self.method in EMBEDDING_METHODS:
            raise InputError("This pool was embedded by a function of yours. Pass it again, as embedder=.")
        return DEFAULT_ENCODER if self.embedder is None else self.embedder


class Retriever:
    """Thread-safe. A demo that asks the query's own question is never picked, nor is any question twice."""

    def __init__(self, spec: Retrieval, cache_dir: PathLike | None = None) -> None:
        self.spec = spec
        self.refine: Callable[[list[int]], list[int]] | None = None
        """A last step over the picked positions, such as FEEDER's necessity search. It is not saved."""
        self._embedder, self._cache_dir = spec.usable_embedder(), cache_dir
        self._vectors: np.ndarray | None = None
        self._lock = threading.Lock()

    def __call__(self, inputs: Mapping[str, Any], static: Sequence[Any] = ()) -> list[Any]:
        """The query's demos, given the predictor's `static` ones."""
        spec = self.spec
        static = static if spec.after_static else ()
        question = content_key(inputs, spec.inputs)
        order, vectors, relevance = self._rank(inputs, question)
        seen = {question, *(content_key(demo, spec.inputs) for demo in static)}
        picked: list[int] = []
        room = spec.max_demo_tokens - sum(map(demo_tokens, static)) if spec.max_demo_tokens else math.inf
        likeness = np.zeros(len(order))
        while len(picked) < spec.k and np.isfinite(relevance).any():
            best = int((relevance - spec.redundancy * likeness).argmax())
            relevance[best] = -np.inf
            demo = spec.pool[order[best]]
            key, size = content_key(demo, spec.inputs), demo_tokens(demo) if spec.max_demo_tokens else 0
            if key in seen or size > room:
                continue
            seen.add(key)
            picked.append(int(order[best]))
            room -= size
            if vectors is not None:
                likeness = np.maximum(likeness, vectors @ vectors[best])
        picked.reverse()  # the best goes next to the query, where it counts most
        return [*static, *(spec.pool[position] for position in (self.refine(picked) if self.refine else picked))]

    def _rank(self, inputs: Mapping[str, Any], question: str) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        """A shortlist of pool positions, their vectors if redundancy counts, and their relevance."""
        spec = self.spec
        count = min(len(spec.pool), max(_SHORTLIST, 4 * spec.k))
        if spec.method == "random":
            # Seeded by the query, so that its prompt repeats and can be cached.
            query = hashlib.sha256(question.encode()).digest()
            rng = np.random.default_rng([spec.seed, *([int.from_bytes(query) % spec.sets] if spec.sets else query)])
            return rng.choice(len(spec.pool), count, replace=False), None, np.zeros(count)
        if spec.method not in EMBEDDING_METHODS:
            return np.arange(count), None, np.zeros(count)
        vectors = self.prepare()
        similarity = vectors @ encode_query(text_of(inputs, spec.inputs), self._embedder)
        order = np.sort(np.argpartition(similarity, -count)[-count:])
        return order, vectors[order] if spec.method == "diverse" else None, similarity[order].astype(float)

    def prepare(self) -> np.ndarray:
        """Embed the pool, once."""
        with self._lock:
            if self._vectors is None:
                texts = [text_of(demo, self.spec.inputs) for demo in self.spec.pool]
                self._vectors = encode_cached(texts, self._embedder, self._cache_dir)
        return self._vectors

    def __deepcopy__(self, memo: dict[int, Any]) -> "Retriever":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Retriever, (self.spec,)


class RetrievingPredict(PlanPart):
    """A predictor that retrieves its demos. Its static `demos` are what plain DSPy uses after loading its state."""

    retriever: Retriever

    def forward(self, **kwargs: Any) -> dspy.Prediction:
        if "demos" not in kwargs:
            kwargs["demos"] = self.retriever(kwargs, self.demos)
        return super().forward(**kwargs)

    async def aforward(self, **kwargs: Any) -> dspy.Prediction:
        if "demos" not in kwargs:
            kwargs["demos"] = await asyncio.to_thread(self.retriever, kwargs, self.demos)
        return await super().aforward(**kwargs)

    def dump_state(self, json_mode: bool = True) -> dict[str, Any]:
        return {**super().dump_state(json_mode), STATE_KEY: self.retriever.spec.model_dump(mode="json")}

    def load_state(self, state: dict[str, Any], **options: Any) -> "RetrievingPredict":
        super().load_state({key: value for key, value in state.items() if key != STATE_KEY}, **options)
        retriever = None
        if saved := state.get(STATE_KEY):
            embedder = saved["embedder"] or self.retriever.spec.embedder
            pool = [restored(demo, self.signature) for demo in saved["pool"]]
            retriever = Retriever(Retrieval(**saved | {"embedder": embedder, "pool": pool}))
        set_retriever(self, retriever)
        return self


def demos_for(predictor: dspy.Predict, inputs: Mapping[str, Any]) -> list[Any]:
    retrieves = isinstance(predictor, RetrievingPredict)
    return predictor.retriever(inputs, predictor.demos) if retrieves else predictor.demos


def retrieval_of(predictor: dspy.Predict) -> Retrieval | None:
    """How a predictor retrieves, or would: a plain one that loaded such a state keeps it as an attribute."""
    if isinstance(predictor, RetrievingPredict):
        return predictor.retriever.spec
    state = vars(predictor).get(STATE_KEY)
    return Retrieval(**state) if state else None


def set_retriever(predictor: dspy.Predict, retriever: Retriever | None) -> None:
    """Make a predictor retrieve, or stop retrieving, in place."""
    vars(predictor).pop(STATE_KEY, None)
    if isinstance(predictor, RetrievingPredict):
        del predictor.retriever
    set_part(predictor, RetrievingPredict, retriever is not None)
    if retriever:
        predictor.retriever = retriever
