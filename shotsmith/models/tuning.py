"""What a model is taught and how, apart from the libraries that teach it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from shotsmith.errors import InputError, require_whole
from shotsmith.models.local import LocalLM

_LORA_RATE, _FULL_RATE = 1e-3, 1e-4


@dataclass(frozen=True)
class Tuning:
    """The training settings. `finetune` describes them."""

    lora: bool = True
    epochs: float = 2
    learning_rate: float | None = None
    batch_size: int = 8

    def __post_init__(self) -> None:
        for name, value in (("epochs", self.epochs), ("learning_rate", self.rate)):
            if not (isinstance(value, int | float) and 0 < value < math.inf):
                raise InputError(f"{name} is {value!r}. Give a number above 0.")
        require_whole(1, batch_size=self.batch_size)

    @property
    def rate(self) -> float:
        default = _LORA_RATE if self.lora else _FULL_RATE
        return default if self.learning_rate is None else self.learning_rate


class TrainingPair(NamedTuple):
    """A prompt's tokens as `LocalLM` reads them, and the tokens that should follow, up to the end of the reply."""

    prompt: list[int]
    answer: list[int]

    @classmethod
    def of_text(cls, lm: LocalLM, prompt: str, completion: str) -> "TrainingPair":
        vocabulary = lm.checkpoint.vocabulary
        tokens = vocabulary.encode_prompt(vocabulary.frame(prompt, lm.chat_template))
        return cls(tokens, [*vocabulary.encode_after(prompt, completion), vocabulary.end_token])

    @classmethod
    def of_chat(cls, lm: LocalLM, messages: list[dict[str, str]]) -> "TrainingPair":
        if not all(isinstance(message["content"], str) for message in messages):
            raise InputError("A local model is tuned on text only. Leave out the image, audio and file fields.")
        vocabulary = lm.checkpoint.vocabulary
        answer = vocabulary.encode(messages[-1]["content"], add_special_tokens=False)
        return cls(vocabulary.encode_chat(messages[:-1]), [*answer, vocabulary.end_token])

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.answer)
