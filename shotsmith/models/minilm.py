"""The default text encoder, all-MiniLM-L6-v2, on onnxruntime. Its vectors are those of sentence-transformers."""

import os
from collections import defaultdict

import joblib
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

# A fixed commit keeps saved heads and cached vectors valid, and needs no network once it is on disk.
_REPOSITORY, _COMMIT = "Xenova/all-MiniLM-L6-v2", "751bff37182d3f1213fa05d7196b954e230abad9"
_LONGEST_TEXT = 256  # tokens, where sentence-transformers cuts
_BATCH_TOKENS = 512
_WIDTH = 384


class MiniLM:
    def __init__(self) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it as it is imported
        import onnxruntime

        self._tokenizer = Tokenizer.from_file(hf_hub_download(_REPOSITORY, "tokenizer.json", revision=_COMMIT))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(_LONGEST_TEXT)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = _threads()
        # Idle threads would spin between one query and the next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        weights = hf_hub_download(_REPOSITORY, "onnx/model.onnx", revision=_COMMIT)
        self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])

    def encode(self, texts: list[str]) -> np.ndarray:
        """The mean of each text's token vectors. Texts of one length go together, so that none is padded."""
        tokens = [self._tokenizer.encode(text).ids for text in texts]
        by_length = defaultdict(list)
        for position, ids in enumerate(tokens):
            by_length[len(ids)].append(position)
        vectors = np.empty((len(texts), _WIDTH), dtype=np.float32)
        for length, positions in by_length.items():
            size = _BATCH_TOKENS // length
            for start in range(0, len(positions), size):
                batch = positions[start : start + size]
                vectors[batch] = self._pooled(np.array([tokens[position] for position in batch], dtype=np.int64))
        return vectors

    def _pooled(self, ids: np.ndarray) -> np.ndarray:
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return self._session.run(["last_hidden_state"], inputs)[0].mean(axis=1)


def _threads() -> int:
    """onnxruntime heeds neither OMP_NUM_THREADS nor a container's share of the cores."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (asked.isdecimal() and int(asked)) or joblib.cpu_count(only_physical_cores=True)
