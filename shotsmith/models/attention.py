"""Attention for many requests packed into one row of tokens, over keys and values that they share."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad, scaled_dot_product_attention

# Kernels add a ragged edge in another order, so queries and keys are padded to whole tiles.
_QUERY_TILE = 4
_KEY_TILE = 32


@dataclass
class Span:
    """One request's share of a step: it reads `slots`, and its new tokens are the last `len(visible)` of them."""

    slots: np.ndarray
    positions: np.ndarray
    visible: np.ndarray  # [new token, slot]


class KeyValueStore:
    """Every layer's keys and values by slot, and a desk on which one request's are laid out in order."""

    def __init__(self, layers: int, capacity: int, key: torch.Tensor) -> None:
        _, heads, _, size = key.shape
        self.layers = key.new_empty(layers, capacity, 2, heads, size).unbind()
        self.desk = key.new_zeros(capacity + _KEY_TILE, 2, heads, size)


class _Reader:
    """One span's tensors, made once a step and used by every layer."""

    def __init__(self, span: Span, on_desk: np.ndarray, desk: torch.Tensor) -> None:
        self.span = span
        length = len(span.slots)
        overlap = min(length, len(on_desk))
        # A prefix that the request before this one left on the desk is not fetched again.
        kept = int(np.append(span.slots[:overlap] == on_desk[:overlap], False).argmin())
        self.fetch = torch.from_numpy(span.slots[kept:]).to(desk.device)
        self.target = desk[kept:length]
        self.keys, self.values = desk[None, : length + -length % _KEY_TILE].permute(2, 0, 3, 1, 4)
        self._masks: dict[int | None, torch.Tensor] = {}

    def mask(self, window: int | None, group: int) -> torch.Tensor:
        if window not in self._masks:
            visible, positions = self.span.visible, self.span.positions
            if window is not None:
                visible = visible & (positions[-len(visible) :, None] - positions < window)
            rows = len(visible) * group
            mask = np.zeros((rows + -rows % _QUERY_TILE, self.keys.shape[2]), np.float32)
            mask[:rows] = -np.inf
            mask[:rows, : visible.shape[1]][visible.repeat(group, 0)] = 0
            self._masks[window] = torch.from_numpy(mask).to(self.keys.device, self.keys.dtype)
        return self._masks[window]


class PackedAttention:
    """One step's attention. Each request attends alone, so that its result does not depend on the others."""

    def __init__(self, store: KeyValueStore, spans: list[Span]) -> None:
        self._layers = iter(store.layers)
        self._sizes = [len(span.visible) for span in spans]
        written = np.concatenate([span.slots[-size:] for span, size in zip(spans, self._sizes, strict=True)])
        self._written = torch.from_numpy(written).to(store.desk.device)
        before = [written[:0], *(span.slots for span in spans)]
        self._readers = [_Reader(span, slots, store.desk) for span, slots in zip(spans, before, strict=False)]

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
        layer.index_copy_(0, self._written, torch.stack([key[0].transpose(0, 1), value[0].transpose(0, 1)], 1))
        _batch, heads, tokens, size = query.shape
        key_heads = key.shape[1]
        group = heads // key_heads
        # Query heads that share a key head become rows of one product.
        rows = query.reshape(key_heads, group, tokens, size).transpose(1, 2).reshape(1, key_heads, -1, size)
        rows = pad(rows, (0, 0, 0, _QUERY_TILE))
        outputs, start = [], 0
        for reader, count in zip(self._readers, self._sizes, strict=True):
            torch.index_select(layer, 0, reader.fetch, out=reader.target)
            mask = reader.mask(sliding_window, group)
            queries = rows.narrow(2, start, mask.shape[0])
            output = scaled_dot_product_attention(queries, reader.keys, reader.values, mask, scale=scaling)
            outputs.append(output.narrow(2, 0, count * group))
            start += count * group
        output = torch.cat(outputs, 2).reshape(key_heads, tokens, group, size)
        return output.transpose(0, 1).reshape(1, tokens, heads, size)
