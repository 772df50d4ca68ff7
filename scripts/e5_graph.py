"""Write shotsmith/models/e5.onnx: the graph of e5-small-v2, a BERT of 12 layers, without its weights.

    pip install onnx && python scripts/e5_graph.py

The weights keep their published names, and are given to the graph as it loads. It takes texts of one length, unpadded.
"""

from itertools import count
from typing import Any

import onnx
from onnx import TensorProto, helper

from shotsmith.models.onnx_encoders import E5_GRAPH, e5_weights

LAYERS, HEADS, EPSILON = 12, 12, 1e-12
FUSED = "com.microsoft"  # onnxruntime's own operators

nodes, numbers = [], count()


def node(operator: str, *inputs: str, **attributes: Any) -> str:
    nodes.append(helper.make_node(operator, inputs, [output := str(next(numbers))], **attributes))
    return output


def linear(x: str, name: str) -> str:
    return node("Add", node("MatMul", x, node("Transpose", f"{name}.weight")), f"{name}.bias")


def normalised(x: str, y: str, name: str) -> str:
    scale, shift = f"{name}.LayerNorm.weight", f"{name}.LayerNorm.bias"
    return node("LayerNormalization", node("Add", x, y), scale, shift, epsilon=EPSILON)


def embedded(ids: str) -> str:
    zero, length = node("Constant", value_ints=[0]), node("Shape", ids, start=1)
    positions = node("Slice", "embeddings.position_embeddings.weight", zero, length)
    first_type = node("Gather", "embeddings.token_type_embeddings.weight", zero)
    words = node("Gather", "embeddings.word_embeddings.weight", ids)
    return normalised(words, node("Add", positions, first_type), "embeddings")


def layer(x: str, name: str) -> str:
    projections = (linear(x, f"{name}.attention.self.{part}") for part in ("query", "key", "value"))
    attended = node("MultiHeadAttention", *projections, num_heads=HEADS, domain=FUSED)
    x = normalised(x, linear(attended, f"{name}.attention.output.dense"), f"{name}.attention.output")
    inner = node("Gelu", linear(x, f"{name}.intermediate.dense"), domain=FUSED)
    return normalised(x, linear(inner, f"{name}.output.dense"), f"{name}.output")


def placeholder(name: str, shape: tuple[int, ...]) -> TensorProto:
    where = [onnx.StringStringEntryProto(key="location", value="weights")]
    return TensorProto(
        name=name, dims=shape, data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL, external_data=where
    )


def main() -> None:
    x = embedded("input_ids")
    for index in range(LAYERS):
        x = layer(x, f"encoder.layer.{index}")
    nodes[-1].output[0] = "last_hidden_state"
    graph = helper.make_graph(
        nodes,
        "e5-small-v2",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["texts", "tokens"])],
        [helper.make_tensor_value_info("last_hidden_state", TensorProto.FLOAT, ["texts", "tokens", None])],
        [placeholder(name, weight.shape) for name, weight in e5_weights().items()],
    )
    versions = [helper.make_opsetid("", 17), helper.make_opsetid(FUSED, 1)]
    E5_GRAPH.write_bytes(helper.make_model(graph, ir_version=8, opset_imports=versions).SerializeToString())


if __name__ == "__main__":
    main()
