"""One forward pass for many requests, computing only the tokens that no earlier request has."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface

from shotsmith.models.attention import KeyValueStore, PackedAttention, Span
from shotsmith.models.hardware import tune
from shotsmith.models.network import Network, Query
from shotsmith.models.prefix_cache import Claim, PrefixCache

# Enough rows for matrix products at full speed, and few enough for activations to stay in the CPU's cache.
STEP_TOKENS = 512
_FEW_TOKENS = 32  # An item of no more is not worth a tile.
_MOST_CACHE_BYTES = 4 * 2**30
_MARK = 2**32  # beyond any token's id
_ATTENTION = "shotsmith"
_attend: ContextVar[Any] = ContextVar("attend")


def _attention(module: Any, query: Any, key: Any, value: Any, mask: Any = None, **options: Any) -> tuple[Any, None]:
    return _attend.get()(query, key, value, **options), None


AttentionInterface.register(_ATTENTION, _attention)


class CannotPack(Exception):
    """The model's tokens meet by other means than plain attention."""


class PackedNetwork(Network):
    """Runs as many queries as fill one pass together, over a cache of prefixes."""

    def __init__(self, model: Any, context_length: int) -> None:
        super().__init__(model, context_length)
        own_attention = model.config._attn_implementation
        try:
            keys = self._probe()
        except CannotPack:
            model.set_attn_implementation(own_attention)
            raise
        token_bytes = 2 * sum(key.numel() * KeyValueStore.dtype_for(key).itemsize for key in keys)
        cache_bytes = min(model.get_memory_footprint(), _MOST_CACHE_BYTES)
        self.capacity = capacity = max(cache_bytes // token_bytes, context_length + STEP_TOKENS)
        self.cache = PrefixCache(capacity)
        self._store = KeyValueStore(len(keys), capacity, keys[0])
        tune(model, pack=True)

    @torch.inference_mode()
    def step(self, queries: Sequence[Query]) -> dict[int, np.ndarray]:
        self.cache.begin_step()
        tokens: list[int] = []
        spans: list[Span] = []
        wanted: dict[int, range] = {}
        for index, query in enumerate(queries):
            if len(tokens) >= STEP_TOKENS:
                break
            preamble, tiled = query.preamble, _tiled(query)
            claim = self.cache.claim(_marked(query.tokens, preamble, tiled), len(query.branches), STEP_TOKENS)
            if claim is None:
                break
            length = len(claim.slots)
            finishes = length == len(query.tokens)
            branches = query.branches if finishes else ()
            start = min(claim.filled, length - 1)  # Logits are not cached, so the last token is always run.
            spans.append(_span(claim, start, preamble, tiled, branches))
            tokens += [*query.tokens[start:length], *(branch[-1] for branch in branches)]
            if finishes:
                wanted[index] = range(len(tokens) - len(branches) - 1, len(tokens))
        positions = np.concatenate([span.positions[-len(span.visible) :] for span in spans]).tolist()
        rows = [row for rows in wanted.values() for row in rows]
        try:
            logits = self._forward(PackedAttention(self._store, spans), tokens, positions, rows or [0])
        except BaseException:
            self.cache.clear()  # It names slots that were never filled.
            raise
        ends = np.cumsum([len(rows) for rows in wanted.values()], dtype=int)
        return dict(zip(wanted, np.split(logits.cpu().numpy(), ends), strict=False))

    def _forward(self, attend: Any, tokens: list[int], positions: list[int], rows: list[int]) -> torch.Tensor:
        inputs = torch.tensor([tokens, positions], device=self.device)
        keep = torch.tensor(rows, device=self.device)
        previous = _attend.set(attend)
        try:
            return self.model(inputs[:1], position_ids=inputs[1:], logits_to_keep=keep, use_cache=False).logits[0]
        finally:
            _attend.reset(previous)

    def _probe(self) -> list[torch.Tensor]:
        """Each layer's key for one token."""
        model, config = self.model, self.model.config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        if kinds or not model._supports_attention_backend:
            raise CannotPack("its layers are not all standard attention")
        keys: list[torch.Tensor] = []

        def record(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> torch.Tensor:
            if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias", "alibi")):
                raise CannotPack("its attention has caps, sinks or biases")
            if value.shape != key.shape or (keys and key.shape != keys[0].shape):
                raise CannotPack("its keys and values differ in size")
            if getattr(config, "sliding_window", None) and "sliding_window" not in options:
                raise CannotPack("its layers do not state their sliding window")
            keys.append(key)
            return query.transpose(1, 2)

        model.set_attn_implementation(_ATTENTION)
        self._forward(record, [0], [0], [0])
        if len(keys) != config.num_hidden_layers:
            raise CannotPack("its layers are not all standard attention")
        return keys


def _tiled(query: Query) -> int:
    """How many tokens attend in tiles. Branches follow the last token's way."""
    prompt = len(query.tokens) - query.written
    if prompt - query.preamble <= _FEW_TOKENS:
        return query.preamble
    return prompt if query.written else prompt + len(query.branches)


def _marked(tokens: list[int], *bounds: int) -> list[int]:
    """Where a bound lies changes the last bits of what follows, so the cache must tell such tokens apart."""
    marked = tokens.copy()
    for bound in bounds:
        if bound < len(tokens):
            marked[bound] += _MARK
    return marked


def _span(claim: Claim, start: int, preamble: int, tiled: int, branches: Sequence[tuple[int, ...]]) -> Span:
    """The prompt's tokens from `start` see what precedes them. A branch sees the prompt and its own prefixes."""
    length = len(claim.slots)
    visible = np.tri(length - start + len(branches), length + len(branches), start, dtype=bool)
    columns = {branch: length + index for index, branch in enumerate(branches)}
    for row, branch in enumerate(branches, length - start):
        visible[row, length:] = False
        visible[row, [columns[branch[: depth + 1]] for depth in range(len(branch))]] = True
    positions = np.append(np.arange(length), np.array([length + len(branch) - 1 for branch in branches], int))
    slots = np.append(claim.slots, np.array(claim.spare[: len(branches)], int))
    return Span(slots, positions, visible, preamble, length, tiled)
