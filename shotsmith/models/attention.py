"""Attention for many requests packed into one row of tokens, over keys and values that they share."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

# A kernel's order of addition follows the shapes that it is given, and bfloat16 magnifies the last bit to about 0.1 in
# a log-probability. So tokens are padded to whole tiles, and each reads keys up to the end of its own tile: its result
# then depends on its own prompt alone, whichever request first computes it.
_TOKEN_TILE, KEY_TILE = 2, 64
_MOST_READERS = 96  # tokens in one product with a preamble, so that their scores stay in the CPU's cache


@dataclass
class Span:
    """One request's share of a step: it reads `slots`, and its new tokens are the last `len(visible)` of them."""

    slots: np.ndarray
    positions: np.ndarray
    visible: np.ndarray  # [new token, slot]
    preamble: int  # So many slots hold the instructions and demos, which other requests are likely to share.
    prompt_length: int  # The slots after these hold branches.


class KeyValueStore:
    """Every layer's keys and then its values, as [head, slot, size]."""

    def __init__(self, layers: int, capacity: int, key: torch.Tensor) -> None:
        _, heads, _, size = key.shape
        self.layers = key.new_empty(layers, 2 * heads, capacity, size).unbind()
        self.device, self.dtype = key.device, key.dtype
        # A GPU wants few kernels. On the CPU, plain products are several times as fast as the fused one.
        self.fused = not key.is_cpu


class _Reading(NamedTuple):
    """Some of the step's tokens, and the slots that they read together."""

    tokens: np.ndarray
    token_positions: np.ndarray
    slots: np.ndarray
    slot_positions: np.ndarray
    visible: np.ndarray  # [token, slot]


def _own_readings(span: Span, offset: int, preamble: int) -> Iterator[_Reading]:
    """The span's new tokens, a tile at a time. Those after the preamble leave it to `_shared_readings`."""
    first, last = len(span.slots) - len(span.visible), len(span.slots)
    tiles = [*range(0, preamble, KEY_TILE), *range(preamble, span.prompt_length, KEY_TILE), span.prompt_length]
    for start, end in pairwise(sorted({first, *(cut for cut in tiles if first < cut < last), last})):
        new, read = np.arange(start - first, end - first), slice(preamble if start >= preamble else 0, end)
        yield _Reading(
            offset + new, span.positions[start:end], span.slots[read], span.positions[read], span.visible[new, read]
        )


def _shared_readings(spans: list[Span], offsets: np.ndarray) -> Iterator[_Reading]:
    """Each preamble is read once for all the tokens that follow it, whichever request they belong to."""
    followers: dict[tuple[int, ...], list[tuple[int, int]]] = defaultdict(list)
    for span, offset in zip(spans, offsets, strict=False):
        new = enumerate(span.positions[-len(span.visible) :].tolist(), offset)
        followers[tuple(span.slots[: span.preamble].tolist())] += [each for each in new if each[1] >= span.preamble > 0]
    for slots, members in followers.items():
        for start in range(0, len(members), _MOST_READERS):
            tokens, positions = np.array(members[start : start + _MOST_READERS]).T
            visible = np.ones((len(tokens), len(slots)), bool)
            yield _Reading(tokens, positions, np.array(slots), np.arange(len(slots)), visible)


class _Reader:
    """One reading, padded to whole tiles. Its tensors are made once a step and used by every layer."""

    def __init__(self, reading: _Reading, store: KeyValueStore) -> None:
        self._reading, self._store = reading, store
        self.tokens = _padded(reading.tokens, _TOKEN_TILE)
        self._slots = torch.from_numpy(_padded(reading.slots, KEY_TILE)).to(store.device)
        self._masks: dict[int | None, torch.Tensor] = {}

    def fetch(self, layer: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return layer.index_select(1, self._slots).chunk(2)

    def mask(self, group: int, window: int | None) -> torch.Tensor:
        if window not in self._masks:
            _, token_positions, _, slot_positions, visible = self._reading
            if window is not None:
                visible = visible & (token_positions[:, None] - slot_positions < window)
            # Finite, because padding sees nothing, and nor may a window see any of a preamble.
            mask = np.full((len(self.tokens), len(self._slots)), torch.finfo(self._store.dtype).min / 4, np.float32)
            mask[: len(visible), : visible.shape[1]][visible] = 0
            self._masks[window] = torch.from_numpy(mask.repeat(group, 0)).to(self._store.device, self._store.dtype)
        return self._masks[window]


def _padded(indexes: np.ndarray, tile: int) -> np.ndarray:
    return np.append(indexes, indexes[-1:].repeat(-len(indexes) % tile))


class PackedAttention:
    """One step's attention. A token's result does not depend on the other requests in the step."""

    def __init__(self, store: KeyValueStore, spans: list[Span]) -> None:
        self._layers, self._fused = iter(store.layers), store.fused
        offsets = np.cumsum([0, *(len(span.visible) for span in spans)])
        own = [
            reading
            for span, offset in zip(spans, offsets, strict=False)
            for reading in _own_readings(span, offset, 0 if store.fused else span.preamble)
        ]
        readings = own if store.fused else [*own, *_shared_readings(spans, offsets)]
        self._readers = [_Reader(reading, store) for reading in readings]
        # Where each token's own and shared results will lie among all the readers'. With no preamble they are one.
        places, start = np.empty((2, offsets[-1]), int), 0
        for index, (reading, reader) in enumerate(zip(readings, self._readers, strict=True)):
            places[0 if index < len(own) else 1 :, reading.tokens] = start + np.arange(len(reading.tokens))
            start += len(reader.tokens)
        written = np.concatenate([span.slots[-len(span.visible) :] for span in spans])
        order = np.concatenate([reader.tokens for reader in self._readers])
        self._written, self._order, self._own, self._shared = (
            torch.from_numpy(indexes).to(store.device) for indexes in (written, order, *places)
        )

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scaling: float | None = None,
        sliding_window: int | None = None,
        **_: Any,
    ) -> torch.Tensor:
        layer = next(self._layers)
        layer.index_copy_(1, self._written, torch.cat([key[0], value[0]]))
        _batch, heads, tokens, size = query.shape
        group, scale = heads // key.shape[1], scaling or size**-0.5
        # Query heads that share a key head become rows of one product: [key head, token, group, size].
        queries = query.reshape(-1, group, tokens, size).transpose(1, 2)
        masks = [reader.mask(group, sliding_window) for reader in self._readers]
        if self._fused:
            output = self._by_fused_kernel(layer, queries, masks, scale)
        else:
            output = self._by_products(layer, queries, key[0], masks, scale)
        return output.transpose(0, 1).reshape(1, tokens, heads, size)

    def _by_fused_kernel(
        self, layer: torch.Tensor, queries: torch.Tensor, masks: list[torch.Tensor], scale: float
    ) -> torch.Tensor:
        outputs = []
        for reader, rows, mask in zip(self._readers, self._dealt(queries), masks, strict=True):
            keys, values = reader.fetch(layer)
            outputs.append(scaled_dot_product_attention(rows[None], keys[None], values[None], mask, scale=scale)[0])
        return self._joined(outputs).index_select(1, self._own)

    def _by_products(
        self, layer: torch.Tensor, queries: torch.Tensor, key: torch.Tensor, masks: list[torch.Tensor], scale: float
    ) -> torch.Tensor:
        # Scores are taken less the token's score on its own key, so that large ones lose little to bfloat16.
        levels = self._dealt((queries * key[:, :, None]).sum(-1, keepdim=True) * scale)
        results = []
        for reader, rows, level, mask in zip(self._readers, self._dealt(queries), levels, masks, strict=True):
            keys, values = reader.fetch(layer)
            scores = (mask - level).baddbmm_(rows, keys.mT, alpha=scale)
            weights = scores.softmax(-1)
            results.append((weights.bmm(values), scores.amax(-1, True), weights.amax(-1, True)))
        outputs, top_scores, top_weights = map(self._joined, zip(*results, strict=True))
        # The two readings count by their softmaxes' sums. In float32 the last bit would vary with the batch.
        log_sums = top_scores.double() - top_weights.double().log()
        share = (log_sums[:, self._shared] - log_sums[:, self._own]).sigmoid().to(outputs.dtype)
        return outputs.index_select(1, self._own).lerp_(outputs.index_select(1, self._shared), share)

    def _dealt(self, by_token: torch.Tensor) -> list[torch.Tensor]:
        """Each reader's rows."""
        parts = by_token.index_select(1, self._order).split([len(reader.tokens) for reader in self._readers], 1)
        return [part.flatten(1, 2) for part in parts]

    def _joined(self, parts: Any) -> torch.Tensor:
        return torch.cat(parts, 1).unflatten(1, (len(self._order), -1))
