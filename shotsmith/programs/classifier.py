"""A linear classifier of a text, over its embedding and its word n-grams. It needs numpy alone."""

import base64
import functools
import re
import zlib
from itertools import pairwise
from typing import Literal, Self

import numpy as np
import pydantic

from shotsmith.errors import InputError
from shotsmith.models.encoder import Embedder, encode_query

_UNSPACED = "\u0e00-\u0e7f\u3040-\u9fff"  # in Thai, Japanese and Chinese each character counts as a word
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|\S")
_MOST_CHARACTERS = 2000
_LEADING_WORDS = 3


class Array(pydantic.BaseModel, frozen=True):
    """A numpy array as a hashable value that is compact in JSON."""

    dtype: Literal["<f2", "<f4", "<u4"]
    shape: tuple[pydantic.NonNegativeInt, ...]
    data: str = pydantic.Field(repr=False)

    @classmethod
    def of(cls, values: np.ndarray, dtype: Literal["<f2", "<f4", "<u4"] = "<f4") -> Self:
        return cls(dtype=dtype, shape=values.shape, data=base64.b64encode(values.astype(dtype).tobytes()).decode())

    @property
    def values(self) -> np.ndarray:
        return _decoded(self)

    @pydantic.model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not np.isfinite(self.values).all():
            raise ValueError("the weights are not all finite")
        return self


@functools.lru_cache(maxsize=64)
def _decoded(array: Array) -> np.ndarray:
    values = np.frombuffer(base64.b64decode(array.data), array.dtype).reshape(array.shape)
    return values.astype(np.float32) if array.dtype == "<f2" else values


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def ngrams(text: str) -> list[int]:
    """Hashes of a text's words, its pairs of words, and its first words with their places."""
    words = _WORD.findall(text[:_MOST_CHARACTERS].casefold())
    pairs = (f"{first} {second}" for first, second in pairwise(["", *words]))
    leading = (f"{place}\t{word}" for place, word in enumerate(words[:_LEADING_WORDS]))
    return sorted({zlib.crc32(term.encode(errors="replace")) for term in (*words, *pairs, *leading)})


class Vocabulary(pydantic.BaseModel, frozen=True):
    """The n-grams that have weights, in ascending order, with their inverse document frequencies."""

    hashes: Array
    idf: Array
    unknown_idf: float

    def tfidf(self, terms: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The columns and values of a text's known n-grams.

        Unknown ones count towards the length, or a new text would look surer than a left-out training row did.
        """
        hashes, wanted = self.hashes.values, np.array(terms, dtype=np.uint32)
        places = np.searchsorted(hashes, wanted)
        inside = places < len(hashes)
        columns = places[inside][hashes[places[inside]] == wanted[inside]]
        values = self.idf.values[columns]
        return columns, values / np.sqrt(values @ values + (len(terms) - len(columns)) * self.unknown_idf**2 or 1)


class Classifier(pydantic.BaseModel, frozen=True):
    embedder: Embedder | None
    """A function cannot be stored, so it is None after loading."""
    vocabulary: Vocabulary
    vector_weights: Array
    ngram_weights: Array
    bias: Array

    @pydantic.field_serializer("embedder", when_used="json")
    def _embedder_name(self, embedder: Embedder | None) -> str | None:
        return embedder if isinstance(embedder, str) else None

    def logits(self, text: str, vector: np.ndarray | None = None) -> np.ndarray:
        """One logit a label. `vector` is the text's unit-length embedding, if the caller has it already."""
        if vector is None:
            if self.embedder is None:
                raise InputError(
                    "This head was fitted with an embedder function of yours. Pass it again, as embedder=."
                )
            vector = encode_query(text, self.embedder)
        if len(vector) != (width := self.vector_weights.shape[0]):
            raise InputError(
                f"This head was fitted on vectors of {width} numbers, and the embedder gives {len(vector)}. "
                "Use the embedder that it was fitted with."
            )
        columns, values = self.vocabulary.tfidf(ngrams(text))
        return vector @ self.vector_weights.values + values @ self.ngram_weights.values[columns] + self.bias.values
