"""Which device and dtype to use, and what makes a model fast on the CPU."""

import ctypes
import platform
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_LEAST_HALF = 2**-24  # the smallest float16 above zero


def best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def best_dtype(device: str) -> str:
    """bfloat16 where the hardware computes in it. Emulated, it is slower than float32."""
    if device.startswith("cuda"):
        native = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if native else "float32"


class PackedLinear(torch.nn.Module):
    """A linear layer whose weights are laid out for oneDNN once, where torch does it on every call."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)
        self.bias = None if bias is None else bias.clone()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if inputs.shape[-2] == 1:  # oneDNN adds up a single row in another order
            return self.forward(torch.cat([inputs, inputs], -2))[..., :1, :]
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")


class HalfLinear(torch.nn.Module):
    """A float32 linear layer whose weights are stored in 16 bits. With AVX2, FBGEMM's kernel for it beats oneDNN's."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.packed = torch.ops.quantized.linear_prepack_fp16(weight, None if bias is None else bias.clone())

    @staticmethod
    def suits(weight: torch.Tensor) -> bool:
        """Whether it is the faster kind here, and loses nothing, as with weights that were published in 16 bits."""
        is_faster = torch.backends.cpu.get_cpu_capability() == "AVX2" and torch.backends.quantized.engine == "x86"
        return is_faster and all((part - part.half()).abs_().max() <= _LEAST_HALF for part in weight.split(64))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.shape[-2]
        if rows % 3:  # FBGEMM adds up one or two leftover rows in another order
            inputs = torch.nn.functional.pad(inputs, (0, 0, 0, -rows % 3))
        return torch.ops.quantized.linear_dynamic_fp16(inputs, self.packed)[..., :rows, :]


def tune(model: Any, *, pack: bool) -> None:
    """Change a model in place, for inference only. With `pack`, its code must not read a linear layer's weights."""
    # bfloat16 logits come in steps of about 0.1, which would tie labels.
    head = model.get_output_embeddings()
    for name, parameter in list(head.named_parameters()):
        setattr(head, name, torch.nn.Parameter(parameter.float(), requires_grad=False))

    native = model.dtype == getattr(torch, best_dtype("cpu"))
    if pack and native and model.device.type == "cpu" and torch.cpu._is_avx2_supported():
        _pack_weights(model)
    model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0].float())

    # Loaded weights map their file, which fine-tuning may rewrite.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    if model.device.type == "cpu":
        _keep_freed_memory()


def _pack_weights(model: Any) -> None:
    for name in [name for name, module in model.named_modules() if type(module) in (torch.nn.Linear, Conv1D)]:
        layer = model.get_submodule(name)
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        kind = HalfLinear if HalfLinear.suits(weight) else PackedLinear
        model.set_submodule(name, kind(weight, layer.bias))


def _keep_freed_memory() -> None:
    """Stop glibc from handing activations back to the kernel after each layer, only to fault them in for the next."""
    if platform.libc_ver()[0] == "glibc":
        for option, mebibytes in ((_M_MMAP_THRESHOLD, 32), (_M_TRIM_THRESHOLD, 128), (_M_TOP_PAD, 64)):
            ctypes.CDLL(None).mallopt(option, mebibytes * 2**20)
