"""Training a local model on training pairs, with transformers' Trainer."""

import math
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from rich.console import Console
from rich.progress import Progress
from safetensors import SafetensorError
from transformers import PrinterCallback, Trainer, TrainingArguments, set_seed
from transformers.pytorch_utils import Conv1D

from shotsmith.errors import ModelError, StorageError
from shotsmith.models.checkpoint import without_progress_bar
from shotsmith.models.local import LocalLM
from shotsmith.models.packing import packs
from shotsmith.models.tuning import TrainingPair, Tuning

_LORA_RANK = 16
_PACK_TOKENS = 512  # attention over a pack is quadratic, though its pairs do not see each other


def train(
    lm: LocalLM, pairs: Sequence[TrainingPair], folder: Path, tuning: Tuning, *, seed: int, progress: bool = True
) -> list[float]:
    """Tune a fresh copy of `lm`'s weights, write it to `folder`, and return each step's loss an answer token."""
    checkpoint = lm.checkpoint
    device, dtype = checkpoint.placement
    # Weights that learn are float32, or small updates would round away. float16 would also need its loss scaled.
    mixed = dtype == "bfloat16"
    bar = Progress(console=Console(stderr=True), disable=not progress, refresh_per_second=2, redirect_stdout=False)
    with _seeded(seed), without_progress_bar(), tempfile.TemporaryDirectory() as scratch, bar:
        model = checkpoint.from_pretrained("AutoModelForCausalLM", dtype=dtype if mixed and tuning.lora else "float32")
        # Plain attention is faster here, but keeps every score for the backward pass, which long pairs cannot afford.
        if mixed and device == "cpu" and all(pair.length <= _PACK_TOKENS for pair in pairs):
            model.set_attn_implementation("eager")
        if tuning.lora:
            model = _with_lora(model)
        task = bar.add_task("Tuning")
        trainer = _AnswerTrainer(
            model,
            _arguments(tuning, scratch, device, seed),
            pairs,
            mixed,
            on_step=lambda steps: bar.update(task, total=steps, advance=1),
        )
        try:
            trainer.train()
        except torch.OutOfMemoryError:
            raise ModelError("Training ran out of memory. Use LoRA, shorter rows or a smaller model.") from None
        if tuning.lora:
            model = model.merge_and_unload()
        _save(model.to(getattr(torch, dtype)), checkpoint.vocabulary.tokenizer, folder)
    return trainer.losses


class _OneDevice(TrainingArguments):
    n_gpu = property(lambda self: min(1, super().n_gpu))  # DataParallel would cut a pack's indexes between GPUs


def _arguments(tuning: Tuning, scratch: str, device: str, seed: int) -> TrainingArguments:
    return _OneDevice(
        output_dir=scratch,
        num_train_epochs=tuning.epochs,
        per_device_train_batch_size=tuning.batch_size,
        learning_rate=tuning.rate,
        warmup_steps=0.1,
        weight_decay=0.01,
        seed=seed,
        use_cpu=device == "cpu",
        use_cache=True,  # Trainer writes this into the saved config; training itself asks for no cache
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
    )


class _AnswerTrainer(Trainer):
    """Takes a batch one pack at a time, and computes logits only where they predict the answer."""

    def __init__(
        self,
        model: Any,
        arguments: TrainingArguments,
        pairs: Sequence[TrainingPair],
        mixed: bool,
        on_step: Callable[[int], None],
    ) -> None:
        # A pack's mask replaces the model's own, so a pack must fit inside a sliding window.
        window = getattr(model.config.get_text_config(), "sliding_window", None) or _PACK_TOKENS
        super().__init__(
            model,
            arguments,
            train_dataset=pairs,
            data_collator=lambda batch: {"packs": list(packs(batch, min(window, _PACK_TOKENS)))},
        )
        self.remove_callback(PrinterCallback)
        self._mixed, self._on_step = mixed, on_step
        self.losses: list[float] = []

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        answer_tokens = sum(len(pack["targets"]) for pack in inputs["packs"])
        step = super().training_step
        loss = torch.stack([step(model, pack, answer_tokens) for pack in inputs["packs"]]).sum()
        self.losses.append(loss.item())
        if not math.isfinite(self.losses[-1]):
            raise ModelError(f"The loss became {self.losses[-1]} at step {len(self.losses)}. Lower the learning rate.")
        self._on_step(self.state.max_steps)
        return loss

    def compute_loss(self, model: Any, inputs: dict[str, Any], num_items_in_batch: int) -> torch.Tensor:
        targets = inputs.pop("targets")
        with torch.autocast(self.args.device.type, torch.bfloat16, enabled=self._mixed):
            logits = model(**inputs, use_cache=False).logits[0]
        return torch.nn.functional.cross_entropy(logits.float(), targets, reduction="sum") / num_items_in_batch


def _with_lora(model: Any) -> Any:
    transposed = any(isinstance(module, Conv1D) for module in model.modules())
    config = LoraConfig(r=_LORA_RANK, lora_alpha=_LORA_RANK, target_modules="all-linear", fan_in_fan_out=transposed)
    return get_peft_model(model, config)


def _save(model: Any, tokenizer: Any, folder: Path) -> None:
    try:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    except (OSError, SafetensorError) as error:
        raise StorageError(f"Cannot write the model to {folder}: {error}. Free some space.") from None


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Trainer seeds the global generators. The caller gets its own states back."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.accelerator.device_count())):
            set_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
