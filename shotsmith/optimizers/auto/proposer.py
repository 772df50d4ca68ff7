"""Asking a model for better instructions, through GEPA's proposer."""

import re
from collections.abc import Mapping, Sequence
from inspect import cleandoc
from typing import Any

import dspy

from shotsmith.optimizers.auto.mistakes import SCORED
from shotsmith.oracles.requests.budget import Cost
from shotsmith.oracles.requests.pricing import Prices
from shotsmith.oracles.requests.provider_errors import RefusedError
from shotsmith.programs.content import rough_tokens
from shotsmith.programs.labels import closed_set, label_text

USUAL_TOKENS, MOST_TOKENS = 300, 1000
"""What a new text adds to the user's. Every prediction pays for it, so a longer one is cut."""

REPLY_TOKENS = 600
_ANSWER_SETTINGS = ("stop", "logprobs", "top_logprobs", "response_format", "n")
_FEWEST_WORDS, _MOST_WORDS = 3, 250  # outside a block, fewer are an answer to the examples, and more are rambling
_RULES = """

The assistant is also told to give these outputs, and in what format, so do not describe a format:
{outputs}
Write rules that hold for new inputs, and do not copy the examples. Use at most {words} words."""


def as_proposer(lm: dspy.BaseLM) -> dspy.BaseLM:
    """The task's own model, less the settings that suit only the task's short answers."""
    settings: dict[str, Any] = {name: None for name in _ANSWER_SETTINGS if name in lm.kwargs}
    if limit := lm.kwargs.get("max_tokens"):
        settings["max_tokens"] = max(limit, REPLY_TOKENS)
    return lm.copy(**settings)


def prompt_for(signature: type[dspy.Signature], instructions: str, examples: Sequence[Mapping[str, Any]]) -> str:
    gepa = _gepa()
    outputs = [
        f"- {name}"
        + (f", one of: {', '.join(map(label_text, labels))}" if (labels := closed_set(f.annotation)) else "")
        for name, f in signature.output_fields.items()
    ]
    prompt = gepa.prompt_renderer({"current_instruction_doc": instructions, "dataset_with_feedback": examples})
    return prompt + _RULES.format(outputs="\n".join(outputs), words=_MOST_WORDS)


def worst_cost(lm: dspy.BaseLM, prompt: str, stated: Mapping[str, tuple[float, float]]) -> Cost:
    prices = Prices(lm, stated)
    return prices.plain(len(prompt.encode()), lm.kwargs.get("max_tokens") or prices.max_tokens)


def propose(lm: dspy.BaseLM, prompt: str, most_tokens: int) -> str:
    """The new instructions, or "" if the model gave none."""
    try:
        reply = lm(prompt)[0] or ""
    except (dspy.ContextWindowExceededError, RefusedError):
        return ""
    return instructions_in(reply if isinstance(reply, str) else reply.get("text") or "", most_tokens)


def instructions_in(reply: str, most_tokens: int) -> str:
    reply = re.sub(r"(?s)\A\s*<think>.*?(</think>|\Z)", "", reply).strip()
    is_unfinished = reply.count("```") == 1 and not reply.endswith("```")
    text = _gepa().output_extractor(reply[reply.find("```") :] if is_unfinished else reply)["new_instruction"]
    if "```" not in reply and not _FEWEST_WORDS <= len(text.split()) <= _MOST_WORDS:
        return ""
    if SCORED in text:  # a weak model copies the examples that it was shown
        return ""
    sentences = re.split(r"(?<=[.!?\n])(?=\s)", text)
    kept = ""
    for sentence in sentences[:-1] if is_unfinished and len(sentences) > 1 else sentences:
        if rough_tokens(kept + sentence) > most_tokens:
            break
        kept += sentence
    return cleandoc(f"\n{kept.strip()}")  # as a signature will hold it


def _gepa() -> Any:
    from gepa.strategies.instruction_proposal import InstructionProposalSignature

    return InstructionProposalSignature
