"""The adapters that a command or a saved result may name."""

import dspy

from shotsmith.programs.plain_adapter import PlainAdapter

ADAPTERS = {
    "plain": PlainAdapter,
    "xml": lambda: dspy.XMLAdapter(use_native_function_calling=True),
    "chat": dspy.ChatAdapter,
    "json": dspy.JSONAdapter,
}


def adapter_name(class_name: str | None) -> str | None:
    """The key in `ADAPTERS` for an adapter's class, if it is one of them."""
    name = (class_name or "").removesuffix("Adapter").lower()
    return name if name in ADAPTERS else None
