"""Attention for many requests packed into one row of tokens, over keys and values that they share."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import embedding_bag, scaled_dot_product_attention

# A kernel's order of addition follows the shapes that it is given, and bfloat16 magnifies the last bit to about 0.1 in
# a log-probability. So tokens are padded to whole tiles, and each reads keys up to the end of its own tile: its result
# then depends on its own prompt alone, whichever request first computes it.
_TOKEN_TILE, _KEY_TILE = 4, 64
_MOST_READERS = 96  # tokens in one product with a preamble, so that their scores stay in the CPU's cache

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta", module=__name__)


@dataclass
class Span:
    """One request's share of a step: it reads `slots`, and its new tokens are the last `len(visible)` of them."""

    slots: np.ndarray
    positions: np.ndarray
    visible: np.ndarray  # [new token, slot]
    preamble: int  # So many slots hold the instructions and demos, which other requests are likely to share.
    prompt_length: int  # The slots after these hold branches.
    tiled: int  # The tokens in so many slots attend in tiles. The rest come a few at a time, and attend sparsely.


class KeyValueStore:
    """Every layer's keys and then its values, as [head, slot, size]."""

    def __init__(self, layers: int, capacity: int, key: torch.Tensor) -> None:
        _, heads, _, size = key.shape
        self.layers = key.new_empty(layers, 2 * heads, capacity, size, dtype=self.dtype_for(key)).unbind()
        self.device, self.dtype = key.device, key.dtype
        # A GPU wants few kernels. On the CPU, plain products are several times as fast as the fused one.
        self.fused = not key.is_cpu

    @staticmethod
    def dtype_for(key: torch.Tensor) -> torch.dtype:
        return torch.float32 if key.is_cpu else key.dtype  # The sparse product has no narrower kernel.


class _Reading(NamedTuple):
    """Some of the step's tokens, and the slots that they read together."""

    tokens: np.ndarray
    token_positions: np.ndarray
    slots: np.ndarray
    slot_positions: np.ndarray
    visible: np.ndarray  # [token, slot]

    def within(self, window: int | None) -> np.ndarray:
        if window is None:
            return self.visible
        return self.visible & (self.token_positions[:, None] - self.slot_positions < window)


def _own_readings(span: Span, offset: int, preamble: int, tiled: int) -> Iterator[tuple[bool, _Reading]]:
    """The span's new tokens in parts, and whether each is a tile. The preamble's followers do not read it here."""
    first, last = len(span.slots) - len(span.visible), len(span.slots)
    cuts = [*range(0, preamble, _KEY_TILE), *range(preamble, min(tiled, span.prompt_length), _KEY_TILE)]
    cuts += [span.prompt_length, tiled]
    for start, end in pairwise(sorted({first, *(cut for cut in cuts if first < cut < last), last})):
        new, read = np.arange(start - first, end - first), slice(preamble if start >= preamble else 0, end)
        positions, visible = span.positions, span.visible[new, read]
        yield start < tiled, _Reading(offset + new, positions[start:end], span.slots[read], positions[read], visible)


def _shared_readings(spans: list[Span], offsets: np.ndarray) -> Iterator[_Reading]:
    """Each preamble is read once for all the tokens that follow it, whichever request they belong to."""
    followers: dict[bytes, list[tuple[int, int]]] = defaultdict(list)
    for span, offset in zip(spans, offsets, strict=False):
        new = enumerate(span.positions[-len(span.visible) :].tolist(), offset)
        followers[span.slots[: span.preamble].tobytes()] += [each for each in new if each[1] >= span.preamble > 0]
    for preamble, members in followers.items():
        slots = np.frombuffer(preamble, int)
        for start in range(0, len(members), _MOST_READERS):
            tokens, positions = np.array(members[start : start + _MOST_READERS]).T
            yield _Reading(tokens, positions, slots, np.arange(len(slots)), np.ones((len(tokens), len(slots)), bool))


class _TileReader:
    """One reading, padded to whole tiles. Its tensors are made once a step and used by every layer."""

    def __init__(self, reading: _Reading, store: KeyValueStore) -> None:
        self._reading, self._store = reading, store
        self.tokens = _padded(reading.tokens, _TOKEN_TILE)
        self._slots = torch.from_numpy(_padded(reading.slots, _KEY_TILE)).to(store.device)
        self._masks: dict[int | None, torch.Tensor] = {}

    def attend(
        self, layer: torch.Tensor, rows: torch.Tensor, levels: torch.Tensor, scale: float, window: int | None
    ) -> tuple[torch.Tensor, ...]:
        """Each row's output, its top score less its level, and that score's weight."""
        keys, values = self._fetch(layer)
        scores = (self._mask(rows, window) - levels).baddbmm_(rows, keys.mT, alpha=scale)
        weights = scores.softmax(-1)
        return weights.bmm(values), scores.amax(-1, True), weights.amax(-1, True)

    def attend_fused(self, layer: torch.Tensor, rows: torch.Tensor, scale: float, window: int | None) -> torch.Tensor:
        keys, values = self._fetch(layer)
        mask = self._mask(rows, window)
        return scaled_dot_product_attention(rows[None], keys[None], values[None], mask, scale=scale)[0]

    def _fetch(self, layer: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return layer.index_select(1, self._slots).to(self._store.dtype).chunk(2)

    def _mask(self, rows: torch.Tensor, window: int | None) -> torch.Tensor:
        if window not in self._masks:
            visible = self._reading.within(window)
            # Finite, because padding sees nothing, and nor may a window see any of a preamble.
            mask = np.full((len(self.tokens), len(self._slots)), torch.finfo(rows.dtype).min / 4, np.float32)
            mask[: len(visible), : visible.shape[1]][visible] = 0
            self._masks[window] = torch.from_numpy(mask.repeat(rows.shape[1] // len(mask), 0)).to(rows)
        return self._masks[window]


def _padded(indexes: np.ndarray, tile: int) -> np.ndarray:
    return np.append(indexes, indexes[-1:].repeat(-len(indexes) % tile))


class _SparseReader:
    """Many small readings as one sparse product, which reads keys and values where they lie and pads nothing."""

    def __init__(self, readings: list[_Reading]) -> None:
        self._readings = readings
        self.tokens = np.concatenate([reading.tokens for reading in readings])
        self._patterns: dict[int | None, torch.Tensor] = {}

    def attend(
        self, layer: torch.Tensor, rows: torch.Tensor, levels: torch.Tensor, scale: float, window: int | None
    ) -> tuple[torch.Tensor, ...]:
        keys, values = layer.flatten(0, 1).chunk(2)
        pattern = self._pattern(layer, rows, window)
        bounds = pattern.crow_indices()
        starts, lengths = bounds[:-1].numpy(), bounds.diff().numpy()
        scores = torch.sparse.sampled_addmm(pattern, rows.flatten(0, 1).float(), keys.T, alpha=scale).values()
        tops = np.maximum.reduceat(scores.numpy(), starts)
        weights = scores.sub_(torch.from_numpy(tops.repeat(lengths))).exp_()
        top_weights = torch.from_numpy(1 / np.add.reduceat(weights.numpy(), starts)).view_as(levels)
        sums = embedding_bag(pattern.col_indices(), values, bounds[:-1], mode="sum", per_sample_weights=weights)
        outputs = sums.view_as(rows).mul_(top_weights).to(rows.dtype)
        return outputs, torch.from_numpy(tops).view_as(levels) - levels, top_weights

    def _pattern(self, layer: torch.Tensor, rows: torch.Tensor, window: int | None) -> torch.Tensor:
        """Which keys each row sees, as [key head and row, key head and slot]."""
        if window not in self._patterns:
            heads, group, capacity = len(rows), rows.shape[1] // len(self.tokens), layer.shape[1]
            seen = [each.slots[row] for each in self._readings for row in each.within(window)]
            seen = [slots for slots in seen for _ in range(group)]
            columns = (np.concatenate(seen) + capacity * np.arange(heads)[:, None]).ravel()
            bounds = np.cumsum([0, *[len(slots) for slots in seen] * heads])
            shape = (heads * len(seen), heads * capacity)
            self._patterns[window] = torch.sparse_csr_tensor(
                bounds, columns, torch.zeros(len(columns), dtype=layer.dtype), shape, check_invariants=False
            )
        return self._patterns[window]


class PackedAttention:
    """One step's attention. A token's result does not depend on the other requests in the step."""

    def __init__(self, store: KeyValueStore, spans: list[Span]) -> None:
        self._layers, self._fused = iter(store.layers), store.fused
        offsets = np.cumsum([0, *(len(span.visible) for span in spans)])
        parts = [
            part
            for span, offset in zip(spans, offsets, strict=False)
            for part in _own_readings(
                span, offset, *(0, len(span.slots)) if store.fused else (span.preamble, span.tiled)
            )
        ]
        tiles = [reading for is_tile, reading in parts if is_tile]
        sparse = [reading for is_tile, reading in parts if not is_tile]
        own: list[Any] = [_TileReader(reading, store) for reading in tiles] + (
            [_SparseReader(sparse)] if sparse else []
        )
        shared = [] if store.fused else [_TileReader(reading, store) for reading in _shared_readings(spans, offsets)]
        self._readers = own + shared
        # Where each token's own and shared results will lie among all the readers'. With no preamble they are one.
        order = np.concatenate([reader.tokens for reader in self._readers])
        own_rows = sum(len(reader.tokens) for reader in own)
        own_places = np.unique(order[:own_rows], return_index=True)[1]
        shared_places = own_places.copy()
        followers, places = np.unique(order[own_rows:], return_index=True)
        shared_places[followers] = own_rows + places
        written = np.concatenate([span.slots[-len(span.visible) :] for span in spans])
        self._written, self._order, self._own, self._shared = (
            torch.from_numpy(indexes).to(store.device) for indexes in (written, order, own_places, shared_places)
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
        layer.index_copy_(1, self._written, torch.cat([key[0], value[0]]).to(layer.dtype))
        _batch, heads, tokens, size = query.shape
        group, scale = heads // key.shape[1], scaling or size**-0.5
        # Query heads that share a key head become rows of one product: [key head, token, group, size].
        queries = query.reshape(-1, group, tokens, size).transpose(1, 2)
        if self._fused:
            dealt = zip(self._readers, self._dealt(queries), strict=True)
            outputs = [reader.attend_fused(layer, rows, scale, sliding_window) for reader, rows in dealt]
            output = self._joined(outputs).index_select(1, self._own)
        else:
            output = self._by_products(layer, queries, key[0], scale, sliding_window)
        return output.transpose(0, 1).reshape(1, tokens, heads, size)

    def _by_products(
        self, layer: torch.Tensor, queries: torch.Tensor, key: torch.Tensor, scale: float, window: int | None
    ) -> torch.Tensor:
        # Scores are taken less the token's score on its own key, so that large ones lose little to bfloat16.
        levels = self._dealt((queries * key[:, :, None]).sum(-1, keepdim=True) * scale)
        dealt = zip(self._readers, self._dealt(queries), levels, strict=True)
        results = [reader.attend(layer, rows, level, scale, window) for reader, rows, level in dealt]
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
