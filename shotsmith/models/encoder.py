"""Text to unit vectors, with the vectors cached on disk."""

import contextlib
import functools
import hashlib
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import diskcache
import numpy as np

from shotsmith.errors import InputError, ModelError, StorageError, require_extra
from shotsmith.models.checkpoint import without_progress_bar
from shotsmith.storage import PathLike, cache_folder, open_store

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
JOINED_ENCODER = "all-MiniLM-L6-v2+e5-small-v2"
"""Three times as slow, and a classifier on its vectors makes fewer mistakes."""
FOLDER = "embeddings-v1"
_CHUNK = 2048  # texts stored at a time, so that an interrupted run keeps most of its work

Embedder = str | Callable[[list[str]], Any]
"""The name or folder of a sentence-transformers model, or a function from texts to vectors."""

_encoding = threading.Lock()  # tokenizers are not thread-safe
_stored_queries: ContextVar[Callable[..., np.ndarray] | None] = ContextVar("stored_queries", default=None)
_waiting: dict[int, int] = {}  # the texts that each long job has yet to encode


def texts_waiting() -> int:
    return sum(_waiting.copy().values())


def encode(texts: Sequence[str], embedder: Embedder) -> np.ndarray:
    """One unit-length row for each text. Nothing is stored."""
    if isinstance(embedder, str):
        with _encoding:
            vectors = _load(embedder).encode(list(texts))
    else:
        vectors = embedder(list(texts))
    try:
        vectors = np.asarray(vectors, dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"The embedder's result is not vectors of one length ({error}). Give one a text.") from None
    if vectors.ndim != 2 or len(vectors) != len(texts) or not np.isfinite(vectors).all():
        raise InputError(
            f"The embedder gave shape {vectors.shape} for {len(texts)} texts. Give one finite vector each."
        )
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)


def encode_cached(texts: Sequence[str], embedder: Embedder, cache_dir: PathLike | None = None) -> np.ndarray:
    """`encode`, through the disk cache. A function is not cached: nothing tells one from another."""
    if not isinstance(embedder, str):
        return encode(texts, embedder)
    with _opened(cache_dir) as store:
        return _through(store, texts, embedder)


def encode_query(text: str, embedder: Embedder) -> np.ndarray:
    """One query's vector. It is stored only inside `storing_queries`."""
    stored = _stored_queries.get()
    return (stored if stored and isinstance(embedder, str) else encode)([text], embedder)[0]


@contextlib.contextmanager
def storing_queries(cache_dir: PathLike | None) -> Iterator[None]:
    """For a job that may be resumed: encoding a query again costs far more than finding its cached reply."""
    # One thread does it all, since each would need a connection that only it can close.
    with _opened(cache_dir) as store, ThreadPoolExecutor(1) as thread:
        token = _stored_queries.set(lambda *query: thread.submit(_through, store, *query).result())
        try:
            yield
        finally:
            _stored_queries.reset(token)
            thread.submit(store.close)


def _opened(cache_dir: PathLike | None) -> diskcache.Cache:
    with _explaining_faults(folder := cache_folder(cache_dir) / FOLDER):
        return open_store(folder)


def _through(store: diskcache.Cache, texts: Sequence[str], embedder: str) -> np.ndarray:
    keys = {text: hashlib.sha256(f"{embedder}\0{text}".encode()).hexdigest() for text in texts}
    with _explaining_faults(store.directory):
        found = {text: store.get(key) for text, key in keys.items()}
        missing = [text for text, vector in found.items() if vector is None]
        for chunk in _counted_chunks(missing):
            found.update(zip(chunk, map(np.ndarray.tobytes, encode(chunk, embedder)), strict=True))
            with store.transact():
                for text in chunk:
                    store.set(keys[text], found[text])
    return np.frombuffer(b"".join(found[text] for text in texts), dtype=np.float32).reshape(len(texts), -1)


def _counted_chunks(texts: list[str]) -> Iterator[list[str]]:
    job = id(texts)
    try:
        for start in range(0, len(texts), _CHUNK):
            if len(texts) > _CHUNK:
                _waiting[job] = len(texts) - start
            yield texts[start : start + _CHUNK]
    finally:
        _waiting.pop(job, None)


@contextlib.contextmanager
def _explaining_faults(folder: PathLike) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error, diskcache.Timeout) as error:
        raise StorageError(f"Cannot use the embeddings in {folder}: {error}. Delete it, or set cache_dir.") from None


@functools.cache
def _load(name: str) -> Any:
    from shotsmith.models.onnx_encoders import JoinedEncoder, minilm

    built_in: dict[str, Callable[[], Any]] = {
        DEFAULT_ENCODER: minilm,
        "all-MiniLM-L6-v2": minilm,
        JOINED_ENCODER: JoinedEncoder,
    }
    if name in built_in and not Path(name).is_dir():
        start = built_in[name]
    else:
        require_extra(f"The text encoder {name}", "local", "sentence_transformers")
        start = functools.partial(_SentenceTransformer, name)
    try:
        return start()
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot load the text encoder {name}: {error}. Check the name and the network.") from None


class _SentenceTransformer:
    def __init__(self, name: str) -> None:
        from sentence_transformers import SentenceTransformer

        with without_progress_bar():
            self._model = SentenceTransformer(name)

    def encode(self, texts: list[str]) -> np.ndarray:
        return self._model.encode(texts, batch_size=64, show_progress_bar=False)
