"""The signatures of the benchmark tasks. Names and instructions are short, since every prompt pays for them."""

from typing import Literal

import dspy


class Trec(dspy.Signature):
    """Classify each question by the type of its answer."""

    question: str = dspy.InputField()
    type: Literal["abbreviation", "description", "entity", "human", "location", "number"] = dspy.OutputField()


class Sst2(dspy.Signature):
    """Classify the sentiment of each movie review."""

    review: str = dspy.InputField()
    sentiment: Literal["negative", "positive"] = dspy.OutputField()


class Sst5(dspy.Signature):
    """Classify the sentiment of each movie review."""

    review: str = dspy.InputField()
    sentiment: Literal["very negative", "negative", "neutral", "positive", "very positive"] = dspy.OutputField()


class Subj(dspy.Signature):
    """Classify each sentence as subjective or objective."""

    sentence: str = dspy.InputField()
    type: Literal["subjective", "objective"] = dspy.OutputField()


class Cola(dspy.Signature):
    """Judge whether each sentence is grammatically acceptable."""

    sentence: str = dspy.InputField()
    grammar: Literal["unacceptable", "acceptable"] = dspy.OutputField()


class Fpb(dspy.Signature):
    """Classify the sentiment of each piece of financial news."""

    news: str = dspy.InputField()
    sentiment: Literal["negative", "neutral", "positive"] = dspy.OutputField()


class Gsm8k(dspy.Signature):
    """Solve the problem step by step, then answer with a number."""

    question: str = dspy.InputField()
    answer: str = dspy.OutputField()


class Aqua(dspy.Signature):
    """Solve the problem step by step, then answer with the letter of one option."""

    question: str = dspy.InputField()
    options: str = dspy.InputField()
    answer: str = dspy.OutputField()


class TabMwp(dspy.Signature):
    """Use the table to solve the problem step by step, then answer with a number or one of the options."""

    table: str = dspy.InputField()
    question: str = dspy.InputField()
    answer: str = dspy.OutputField()


class FinQa(dspy.Signature):
    """Use the report and its table to work step by step, then answer with a number, a percentage with %, yes or no."""

    report: str = dspy.InputField()
    table: str = dspy.InputField()
    question: str = dspy.InputField()
    answer: str = dspy.OutputField()


class StrategyQa(dspy.Signature):
    """Recall the facts that bear on the question, then answer yes or no."""

    question: str = dspy.InputField()
    answer: str = dspy.OutputField()


class SmCalFlow(dspy.Signature):
    """Translate each request to a calendar assistant into a Lispress program."""

    context: str = dspy.InputField()
    request: str = dspy.InputField()
    lispress: str = dspy.OutputField()


def reasoner(signature: type[dspy.Signature]) -> dspy.Module:
    """A chain of thought whose rationale is plain text, which reaches reasoning models in the demos too."""
    return dspy.ChainOfThought(signature, rationale_field_type=str)
