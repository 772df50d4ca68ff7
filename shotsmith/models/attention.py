"""Attention for many requests packed into one row of tokens, over keys and values that they share."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from shotsmith.models.hardware import fused_attention_is_slow

# A kernel's order of addition follows the shapes that it is given, and bfloat16 magnifies the last bit to about 0.1 in
# a log-probability. So queries are padded to whole tiles, and a token reads keys up to the end of its own tile: its
# result then depends on its position alone, whichever request first computes it.
_FUSED_QUERY_TILE, _PRODUCT_QUERY_TILE = 4, 2
_KEY_TILE = 64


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
        self._desk = key.new_zeros((capacity + _KEY_TILE) * 2 * heads * size)
        self.device, self.dtype = key.device, key.dtype
        self.fused = not fused_attention_is_slow(key.device.type, key.dtype)

    def desk(self, width: int) -> torch.Tensor:
        """[keys or values, head, slot, size]. It has no gaps, or each product would first copy it."""
        _, _, heads, size = self.layers[0].shape
        return self._desk[: 2 * heads * width * size].view(2, heads, width, size)


class _Block(NamedTuple):
    """A span's new tokens that end in one tile of keys. `start` is the first one's place in the step."""

    start: int
    slots: np.ndarray
    positions: np.ndarray
    visible: np.ndarray

    @property
    def width(self) -> int:
        return _round_up(len(self.slots), _KEY_TILE)


def _blocks(spans: list[Span]) -> Iterator[_Block]:
    offset = 0
    for span in spans:
        first = len(span.slots) - len(span.visible)
        tiles = range(_round_up(first, _KEY_TILE), span.prompt_length, _KEY_TILE)
        for start, end in pairwise(sorted({first, *tiles, span.prompt_length, len(span.slots)})):
            yield _Block(
                offset, span.slots[:end], span.positions[:end], span.visible[start - first : end - first, :end]
            )
            offset += end - start


class _Rows(NamedTuple):
    """One layer's queries. The `group` query heads that share a key head become rows of one product."""

    queries: torch.Tensor  # [key head, token and group, size]
    levels: torch.Tensor  # Each row's score on its own key. Less this, large scores lose little to bfloat16.
    group: int
    window: int | None
    scale: float


class _Reader:
    """One block's tensors, made once a step and used by every layer."""

    def __init__(self, block: _Block, before: _Block | None, store: KeyValueStore) -> None:
        self._block, self._store = block, store
        self.start, self._tokens = block.start, len(block.visible)
        on_desk = before.slots[: len(block.slots)] if before and before.width == block.width else block.slots[:0]
        # A prefix that the block before this one left on the desk is not fetched again.
        kept = int(np.append(block.slots[: len(on_desk)] == on_desk, False).argmin())
        self._fetch = torch.from_numpy(block.slots[kept:]).to(store.device)
        desk = store.desk(block.width)
        self._keys, self._values = desk
        self._target = desk[:, :, kept : len(block.slots)].permute(2, 0, 1, 3)
        self._masks: dict[int | None, torch.Tensor] = {}

    def attend(self, layer: torch.Tensor, rows: _Rows) -> torch.Tensor:
        self._target.copy_(layer.index_select(0, self._fetch))
        mask = self._mask(rows.group, rows.window)
        own = slice(self.start * rows.group, self.start * rows.group + len(mask))
        queries, keys, values = rows.queries[:, own], self._keys, self._values
        if self._store.fused:
            output = scaled_dot_product_attention(queries[None], keys[None], values[None], mask, scale=rows.scale)[0]
        else:
            scores = (mask - rows.levels[:, own]).baddbmm_(queries, keys.mT, alpha=rows.scale)
            output = scores.softmax(-1).bmm(values)
        return output[:, : self._tokens * rows.group]

    def _mask(self, group: int, window: int | None) -> torch.Tensor:
        if window not in self._masks:
            block, store = self._block, self._store
            visible = block.visible
            if window is not None:
                visible = visible & (block.positions[-self._tokens :, None] - block.positions < window)
            rows, tile = self._tokens * group, _FUSED_QUERY_TILE if store.fused else _PRODUCT_QUERY_TILE
            mask = np.zeros((_round_up(rows, tile), block.width), np.float32)
            mask[:rows] = -np.inf
            mask[:rows, : len(block.slots)][visible.repeat(group, 0)] = 0
            self._masks[window] = torch.from_numpy(mask).to(store.device, store.dtype)
        return self._masks[window]


def _round_up(number: int, tile: int) -> int:
    return number + -number % tile


class PackedAttention:
    """One step's attention. Each request attends alone, so that its result does not depend on the others."""

    def __init__(self, store: KeyValueStore, spans: list[Span]) -> None:
        self._layers = iter(store.layers)
        written = np.concatenate([span.slots[-len(span.visible) :] for span in spans])
        self._written = torch.from_numpy(written).to(store.device)
        # In this order, blocks that can share the desk follow each other.
        blocks = sorted(_blocks(spans), key=lambda block: (block.width, block.slots.tobytes()))
        self._readers = [_Reader(block, before, store) for block, before in zip(blocks, [None, *blocks], strict=False)]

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
        scale = size**-0.5 if scaling is None else scaling
        queries = query.reshape(key_heads, group, tokens, size).transpose(1, 2)
        levels = (queries * key[0, :, :, None]).sum(-1, keepdim=True) * scale
        queries, levels = (pad(each.flatten(1, 2), (0, 0, 0, _FUSED_QUERY_TILE)) for each in (queries, levels))
        rows = _Rows(queries, levels, group, sliding_window, scale)
        outputs = {reader.start: reader.attend(layer, rows) for reader in self._readers}
        output = torch.cat([outputs[start] for start in sorted(outputs)], 1).reshape(key_heads, tokens, group, size)
        return output.transpose(0, 1).reshape(1, tokens, heads, size)
