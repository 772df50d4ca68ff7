"""What `PlainAdapter` tells `LocalLM` about the reply that it expects. It travels as JSON in `Config.extensions`."""

from typing import TypedDict

FORM_KEY = "plain_form"


class Blank(TypedDict):
    """One output field. With `options` the model chooses among them; without, it writes freely."""

    prefix: str
    options: list[str]
    one_line: bool


class Form(TypedDict):
    """The fields to fill, in order, and the strings that end free text. The prompt ends on the first one's prefix."""

    blanks: list[Blank]
    ends: list[str]
