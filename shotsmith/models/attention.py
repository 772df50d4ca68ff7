"""Attention for many requests packed into one row of tokens, over keys and values that they share."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad, scaled_dot_product_attention

# A kernel's order of addition follows the shapes that it is given, and bfloat16 magnifies the last bit to about 0.1 in
# a log-probability. So queries are padded to whole tiles, and a token reads keys up to the end of its own tile: its
# result then depends on its position alone, whichever request first computes it.
_QUERY_TILE = 4
_KEY_TILE = 32


@dataclass
class Span:
    """One request's share of a step: it reads `slots`, and its new tokens are the last `len(visible)` of them."""

    slots: np.ndarray
    positions: np.ndarray
    visible: np.ndarray  # [new token, slot]
    prompt_length: int  # The slots after these hold branches.


class KeyValueStore:
    """Every layer's keys and values by slot, and a desk on which one request's are laid out in order."""

    def __init__(self, layers: int, capacity: int, key: torch.Tensor) -> None:
        _, heads, _, size = key.shape
        self.layers = key.new_empty(layers, capacity, 2, heads, size).unbind()
        self.desk = key.new_zeros(capacity + _KEY_TILE, 2, heads, size)


class _Block(NamedTuple):
    """Some rows of queries, and what they attend to."""

    rows: int
    keys: torch.Tensor
    values: torch.Tensor
    mask: torch.Tensor


class _Reader:
    """One span's tensors, made once a step and used by every layer."""

    def __init__(self, span: Span, on_desk: np.ndarray, desk: torch.Tensor) -> None:
        self._span, self._desk = span, desk
        overlap = min(len(span.slots), len(on_desk))
        # A prefix that the request before this one left on the desk is not fetched again.
        kept = int(np.append(span.slots[:overlap] == on_desk[:overlap], False).argmin())
        self.fetch = torch.from_numpy(span.slots[kept:]).to(desk.device)
        self.target = desk[kept : len(span.slots)]
        self._blocks: dict[int | None, list[_Block]] = {}

    def blocks(self, window: int | None, group: int) -> list[_Block]:
        if window not in self._blocks:
            span = self._span
            first = len(span.slots) - len(span.visible)
            visible = span.visible
            if window is not None:
                visible = visible & (span.positions[first:, None] - span.positions < window)
            tiles = range(_round_up(first, _KEY_TILE), span.prompt_length, _KEY_TILE)
            cuts = sorted({first, *tiles, span.prompt_length, len(span.slots)})
            self._blocks[window] = [
                self._block(visible[start - first : end - first, :end].repeat(group, 0))
                for start, end in pairwise(cuts)
            ]
        return self._blocks[window]

    def _block(self, visible: np.ndarray) -> _Block:
        rows, length = visible.shape
        mask = np.zeros((_round_up(rows, _QUERY_TILE), _round_up(length, _KEY_TILE)), np.float32)
        mask[:rows] = -np.inf
        mask[:rows, :length][visible] = 0
        keys, values = self._desk[None, : mask.shape[1]].permute(2, 0, 3, 1, 4)
        return _Block(rows, keys, values, torch.from_numpy(mask).to(keys.device, keys.dtype))


def _round_up(number: int, tile: int) -> int:
    return number + -number % tile


class PackedAttention:
    """One step's attention. Each request attends alone, so that its result does not depend on the others."""

    def __init__(self, store: KeyValueStore, spans: list[Span]) -> None:
        self._layers = iter(store.layers)
        written = np.concatenate([span.slots[-len(span.visible) :] for span in spans])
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
        for reader in self._readers:
            torch.index_select(layer, 0, reader.fetch, out=reader.target)
            for block in reader.blocks(sliding_window, group):
                queries = rows.narrow(2, start, block.mask.shape[0])
                output = scaled_dot_product_attention(queries, block.keys, block.values, block.mask, scale=scaling)
                outputs.append(output.narrow(2, 0, block.rows))
                start += block.rows
        output = torch.cat(outputs, 2).reshape(key_heads, tokens, group, size)
        return output.transpose(0, 1).reshape(1, tokens, heads, size)
