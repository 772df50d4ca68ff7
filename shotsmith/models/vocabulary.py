"""Text to tokens and back."""

from functools import cached_property
from typing import Any

from shotsmith.errors import ModelError


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        """A conversation in the model's chat template. A base model has none, and reads the turns as paragraphs."""
        if not self.tokenizer.chat_template:
            return self.encode("\n\n".join(message["content"] for message in messages))
        try:
            text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except Exception as error:
            raise ModelError(
                f"The model's chat template refuses these messages ({error}). Use PlainAdapter."
            ) from error
        return self.encode(text, add_special_tokens=False)

    def encode_after(self, before: str, text: str) -> list[int]:
        """The tokens of `text` where it follows `before`. Some tokenizers split the start of a string differently."""
        head = self.encode(before, add_special_tokens=False)
        whole = self.encode(before + text, add_special_tokens=False)
        return whole[len(head) :] if whole[: len(head)] == head else self.encode(text, add_special_tokens=False)

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    @cached_property
    def line_breaks(self) -> list[int]:
        """Every token that begins with a line break."""
        texts = self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))])
        return [token for token, text in enumerate(texts) if text.startswith("\n")]
