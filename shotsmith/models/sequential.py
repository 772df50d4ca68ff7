"""One request at a time on transformers' own cache, for a model whose requests cannot be packed."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from shotsmith.errors import ModelError
from shotsmith.models.hardware import tune
from shotsmith.models.network import Network, Query


class SequentialNetwork(Network):
    """Keeps the state after the last preamble, and after the last query so that a reply goes on from it."""

    def __init__(self, model: Any, context_length: int) -> None:
        super().__init__(model, context_length)
        tune(model, pack=False)
        cache = self._forward([0], None)[1]
        if cache is None:
            raise ModelError(
                f"LocalLM cannot run {type(model).__name__}, which returns no cache. "
                "Serve it with vLLM or llama.cpp, and reach it through dspy.LM."
            )
        # Mamba's layers silently start afresh when given several tokens after a state. Gated DeltaNet's go on from it.
        recurrent = any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in cache.layers)
        self._resumes = not recurrent or hasattr(model.config.get_text_config(), "linear_conv_kernel_dim")
        self._preamble: tuple[list[int], Any] = ([], None)
        self._last: tuple[list[int], Any] = ([], None)

    @torch.inference_mode()
    def step(self, queries: Sequence[Query]) -> dict[int, np.ndarray]:
        query = queries[0]
        (tokens, cache), self._last = self._last, ([], None)
        if not (query.written and tokens == query.tokens[:-1]):
            tokens = query.tokens[: query.preamble if self._resumes else 0]
            cache = deepcopy(self._after_preamble(tokens))
        row, cache = self._forward(query.tokens[len(tokens) :], cache)
        rows, ancestors = [row], [cache]
        for branch in query.branches:  # A recurrent state cannot be wound back, so each branch has a copy.
            del ancestors[len(branch) :]
            row, extended = self._forward(branch[-1:], deepcopy(ancestors[-1]))
            rows.append(row)
            ancestors.append(extended)
        self._last = (query.tokens, cache)
        return {0: torch.stack(rows).cpu().numpy()}

    def _after_preamble(self, tokens: list[int]) -> Any:
        if tokens != self._preamble[0]:
            self._preamble = (tokens, self._forward(tokens, None)[1] if tokens else None)
        return self._preamble[1]

    def _forward(self, tokens: Sequence[int], cache: Any) -> tuple[torch.Tensor, Any]:
        output = self.model(torch.tensor([tokens], device=self.device), cache=cache, use_cache=True, logits_to_keep=1)
        return output.logits[0, -1].float(), output.get("cache")
