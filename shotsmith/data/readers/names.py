"""From the headers that people write to names that DSPy accepts as fields."""

import keyword
import re
import unicodedata
from collections.abc import Sequence

from shotsmith.data.readers.values import folded
from shotsmith.data.wording import shown
from shotsmith.errors import InputError

# Attributes of dspy.Signature, Example and Prediction, arguments that Predict and Example take for themselves, and
# ChatAdapter's end marker. Importing dspy to ask it takes seconds, so a test holds this list against it.
_RESERVED = re.compile(
    r"append|append_instructions|base|completed|completions|config|construct|copy|delete|demos|dict|dump_state|equals"
    r"|fields|from_completions|from_orm|get|get_lm_usage|input_fields|inputs|insert|instructions|items|json|keys"
    r"|labels|lm|load_state|mro|new_signature|output_fields|parse_file|parse_obj|parse_raw|prepend|register|schema"
    r"|schema_json|self|set_lm_usage|signature|update_forward_refs|validate|values|with_inputs|with_instructions"
    r"|with_updated_fields|without"
)


def field_name(header: str) -> str:
    """A lower-case identifier that is safe in a dspy.Signature: "Ticket Text" is `ticket_text`, "Class" `class_`."""
    text = unicodedata.normalize("NFKC", header).lower()
    words = "".join(c if c.isalnum() and f"a{c}".isidentifier() else " " for c in text).split()
    name = "_".join(words) or "column"
    if not name.isidentifier() or name.startswith("model_"):
        return f"column_{name}"
    return f"{name}_" if keyword.iskeyword(name) or _RESERVED.fullmatch(name) else name


def field_names(headers: Sequence[str]) -> list[str]:
    """One name a header. Different headers that would share a name, as "Price $" and "Price %" do, are numbered."""
    seen: set[str] = set()
    names: dict[str, None] = {}
    for header in headers:
        if header in seen:
            raise InputError(f"two columns have the header {shown(header)}. Rename or delete one of them.")
        seen.add(header)
        name = stem = field_name(header)
        if name in names:
            name = f"{stem.rstrip('_')}_{len(names) + 1}"
        while name in names:
            name += "_"
        names[name] = None
    return list(names)


def place_of(wanted: str, headers: Sequence[str], names: Sequence[str]) -> int | None:
    """Which column a user means, by its header or by its field's name."""
    # Exact forms come first, so that "ID" is told from "id", and "Price %" from "Price $".
    for form in (str.strip, folded, lambda name: field_name(name).replace("_", "")):
        for place, name in [*enumerate(headers), *enumerate(names)]:
            if form(name) == form(wanted):
                return place
    return None
