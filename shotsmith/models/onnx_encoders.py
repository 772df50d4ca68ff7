"""The text encoders that need no torch: two published models on onnxruntime, and the two joined."""

import os
from collections import defaultdict
from pathlib import Path

import joblib
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

# A fixed commit keeps saved heads and cached vectors valid, and needs no network once it is on disk.
_MINILM = {"repo_id": "Xenova/all-MiniLM-L6-v2", "revision": "751bff37182d3f1213fa05d7196b954e230abad9"}
_E5 = {"repo_id": "intfloat/e5-small-v2", "revision": "ffb93f3bd4047442299a41ebb6fa998a38507c52"}
E5_GRAPH = Path(__file__).with_name("e5.onnx")
"""From scripts/e5_graph.py. Mirrors of the hub may hold this model only as safetensors."""

_BATCH_TOKENS = 512
_WIDTH = 384
# Changing these would change the vectors that saved heads were fitted on.
_UNRELATED_TEXTS = [
    "What time does the last train leave?",
    "The committee approved the budget on Tuesday.",
    "I really enjoyed that.",
    "This is not what I asked for.",
    "Water boils at a lower temperature at high altitude.",
    "please send me the file",
    "She walked home through the rain.",
    "Shares fell three percent after the report.",
    "How do I change a flat tyre?",
    "The function returns an empty list.",
    "Patients were given a daily dose for six weeks.",
    "ok thanks",
]


def minilm() -> "OnnxEncoder":
    return OnnxEncoder(_download(_MINILM, "tokenizer.json"), _download(_MINILM, "onnx/model.onnx"), {}, most_tokens=256)


def e5() -> "OnnxEncoder":
    return OnnxEncoder(_download(_E5, "tokenizer.json"), str(E5_GRAPH), e5_weights(), most_tokens=512)


def e5_weights() -> dict[str, np.ndarray]:
    published = load_file(_download(_E5, "model.safetensors"))
    return {name: published[name] for name in sorted(published) if "pooler" not in name and "_ids" not in name}


def _download(source: dict[str, str], file: str) -> str:
    return hf_hub_download(source["repo_id"], file, revision=source["revision"])


class OnnxEncoder:
    """`weights` are those that the graph's file lacks. Texts are cut where sentence-transformers cuts them."""

    def __init__(self, tokenizer: str, graph: str, weights: dict[str, np.ndarray], most_tokens: int) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it as it is imported
        import onnxruntime

        self._tokenizer = Tokenizer.from_file(tokenizer)
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(most_tokens)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = _threads()
        # Idle threads would spin between one query and the next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(weight) for weight in weights.values()]
        options.add_external_initializers(list(weights), values)
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]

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
        return self._session.run(["last_hidden_state"], {name: inputs[name] for name in self._inputs})[0].mean(axis=1)


class JoinedEncoder:
    """MiniLM's vector, which tells topics apart, beside e5's, which also knows tone and form."""

    def __init__(self) -> None:
        self._minilm, self._e5 = minilm(), e5()
        # All of e5's vectors lie close together. Less what any text has, they weigh as much as MiniLM's.
        self._centre = _unit(self._e5.encode(_UNRELATED_TEXTS)).mean(axis=0)

    def encode(self, texts: list[str]) -> np.ndarray:
        return np.hstack([_unit(self._minilm.encode(texts)), _unit(_unit(self._e5.encode(texts)) - self._centre)])


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _threads() -> int:
    """onnxruntime heeds neither OMP_NUM_THREADS nor a container's share of the cores."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (asked.isdecimal() and int(asked)) or joblib.cpu_count(only_physical_cores=True)
