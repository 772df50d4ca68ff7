"""A model's files, its tokenizer, and the one loaded copy of its weights. Nothing is read before it is needed."""

import hashlib
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shotsmith.errors import InputError, ModelError

if TYPE_CHECKING:
    from shotsmith.models.batcher import Batcher
    from shotsmith.models.vocabulary import Vocabulary

DTYPES = ("bfloat16", "float16", "float32")
# The cache of keys and values must hold one whole prompt, so this bounds its memory.
LONGEST_CONTEXT = 32_768
_MODEL_SUFFIXES = {".safetensors", ".bin", ".json", ".jinja", ".model"}

_loading = threading.RLock()
_loaded: "weakref.WeakValueDictionary[tuple[str, str], Batcher]" = weakref.WeakValueDictionary()


class Checkpoint:
    """A Hugging Face id or a folder, with the device and dtype to run it on. Copies of an LM share one."""

    def __init__(self, source: str, device: str | None, dtype: str | None) -> None:
        if dtype is not None and dtype not in DTYPES:
            raise InputError(f"dtype {dtype!r} is not supported. Use one of {', '.join(DTYPES)}.")
        self.source, self.device, self.dtype = source, device, dtype
        self._batcher: Batcher | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Checkpoint":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self.source, self.device, self.dtype)

    @cached_property
    def fingerprint(self) -> str:
        return self._current_fingerprint()

    def _current_fingerprint(self) -> str:
        if Path(self.source).is_dir():
            files = sorted(file for file in Path(self.source).resolve().iterdir() if file.suffix in _MODEL_SUFFIXES)
            stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
            version = hashlib.sha256(repr(stamps).encode()).hexdigest()[:40]
        else:
            version = self._revision
        return f"{version}-{self.placement[1]}"

    @cached_property
    def context_length(self) -> int:
        config = self.from_pretrained("AutoConfig").get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        # Past this length LongRoPE rescales every position, and a cached prefix would no longer hold.
        if rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
        return min(getattr(config, "max_position_embeddings", LONGEST_CONTEXT), LONGEST_CONTEXT)

    @cached_property
    def vocabulary(self) -> "Vocabulary":
        from shotsmith.models.vocabulary import Vocabulary

        return Vocabulary(self.from_pretrained("AutoTokenizer"))

    def load(self) -> "Batcher":
        """The running model, shared with every other checkpoint of the same weights, device and dtype."""
        if self._batcher is None:
            with _loading:
                key = (self.fingerprint, self.placement[0])
                self._batcher = _loaded[key] = _loaded.get(key) or self._start()
        return self._batcher

    def _start(self) -> "Batcher":
        from shotsmith.models.batcher import Batcher
        from shotsmith.models.packed import CannotPack, PackedNetwork
        from shotsmith.models.sequential import SequentialNetwork

        if self._current_fingerprint() != self.fingerprint:
            raise ModelError(
                f"The files in {self.source!r} have changed since this LocalLM named them. Make a new one."
            )
        device, dtype = self.placement
        vocabulary, context_length = self.vocabulary, self.context_length
        with self._explained():
            model = self.from_pretrained("AutoModelForCausalLM", dtype=dtype).to(device)
        try:
            return Batcher(PackedNetwork(model, context_length), vocabulary)
        except CannotPack:
            return Batcher(SequentialNetwork(model, context_length), vocabulary)

    @cached_property
    def placement(self) -> tuple[str, str]:
        from shotsmith.models.hardware import best_device, best_dtype

        device = self.device or best_device()
        return device, self.dtype or best_dtype(device)

    @cached_property
    def _revision(self) -> str:
        """The hub commit. One already on disk is preferred, so that a run needs no network and keeps its cache."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        with self._explained():
            config = try_to_load_from_cache(self.source, "config.json")
            return Path(config if isinstance(config, str) else hf_hub_download(self.source, "config.json")).parent.name

    def from_pretrained(self, auto_class: str, **options: Any) -> Any:
        with _loading, self._explained():
            import transformers
            from huggingface_hub import try_to_load_from_cache

            revision = None if Path(self.source).is_dir() else self._revision
            on_disk = revision is None or all(
                isinstance(try_to_load_from_cache(self.source, name, revision=revision), str)
                for name in ("tokenizer.json", "model.safetensors")
            )
            # A download is worth a progress bar. Reading from disk is not, and would break into the caller's own.
            with without_progress_bar() if on_disk else nullcontext():
                return getattr(transformers, auto_class).from_pretrained(
                    self.source, revision=revision, local_files_only=on_disk, trust_remote_code=False, **options
                )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(
                f"The local model {self.source!r} cannot be loaded: {str(error).strip().partition(chr(10))[0]}\n"
                "Give the Hugging Face id of a causal language model, or a folder written by `save_pretrained`."
            ) from error


@contextmanager
def without_progress_bar() -> Iterator[None]:
    from transformers.utils import logging

    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()
