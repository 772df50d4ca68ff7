"""Text to tokens and back."""

import re
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from shotsmith.errors import ModelError

# Some templates state the date, which would change replies from one day to the next.
_TODAY = date(2026, 1, 1)
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class Prompt(NamedTuple):
    text: str
    templated: bool = False  # A template writes the special tokens that the tokenizer would add.


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def encode_prompt(self, prompt: Prompt, reply: str = "") -> list[int]:
        return self.encode(prompt.text + reply, add_special_tokens=not prompt.templated)

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        """A conversation in the model's chat template. A base model has none, and reads the turns as paragraphs."""
        if not self.tokenizer.chat_template:
            return self.encode("\n\n".join(message["content"] for message in messages))
        return self.encode_prompt(Prompt(self._in_template(messages), templated=True))

    def frame(self, text: str, chat_template: bool) -> Prompt:
        """`PlainAdapter`'s prompt. In the template it is the user's turn, and its last line opens the model's."""
        if not chat_template:
            return Prompt(text)
        request, _, cue = text.rpartition("\n")
        return Prompt(self._in_template([{"role": "user", "content": request}]) + cue, templated=True)

    @cached_property
    def template_settings(self) -> list[str]:
        """The names in the chat template that are overruled."""
        return [name for name in ("enable_thinking", "strftime_now") if name in str(self.tokenizer.chat_template)]

    def _in_template(self, messages: list[dict[str, str]]) -> str:
        try:
            template = _NOW.sub(lambda call: repr(_TODAY.strftime(call[2])), self.tokenizer.get_chat_template())
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, chat_template=template, enable_thinking=False
            )
        except Exception as error:
            raise ModelError(
                f"The model's chat template refuses these messages ({error}). Use PlainAdapter, with no chat_template."
            ) from error

    def encode_after(self, before: str, text: str) -> list[int]:
        """The tokens of `text` where it follows `before`. Some tokenizers split the start of a string differently."""
        head = self.encode(before, add_special_tokens=False)
        whole = self.encode(before + text, add_special_tokens=False)
        return whole[len(head) :] if whole[: len(head)] == head else self.encode(text, add_special_tokens=False)

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    @property
    def end_token(self) -> int:
        if (token := self.tokenizer.eos_token_id) is None:
            name = self.tokenizer.name_or_path
            raise ModelError(f"The tokenizer of {name!r} has no end token to teach. Give it an eos_token.")
        return token

    @cached_property
    def line_breaks(self) -> list[int]:
        """Every token that begins with a line break."""
        texts = self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))])
        return [token for token, text in enumerate(texts) if text.startswith("\n")]
