import math
import random
import re
from typing import Literal

import dspy
import pytest
from contract import compile_with
from dspy.lm15 import TokenLogprob, TopLogprob
from scripted import Server, gold, in_format, items_in, make_rows

from shotsmith import Feeder, LocalLM, PlainAdapter
from shotsmith.programs.probabilities import label_logprobs, logprob_settings


def token(text, **others):
    return alternatives(text, {text: 0.6, **others})


def alternatives(text, top):
    return TokenLogprob(text, math.log(0.6), top=tuple(TopLogprob(t, math.log(p)) for t, p in top.items()))


def probabilities(answer, tokens, labels, **others):
    found = label_logprobs(dspy.Prediction(answer=answer, **others, logprobs=tokens), "answer", labels)
    return found and {label: round(math.exp(value), 6) for label, value in found.items()}


def test_the_answers_first_token_tells_the_labels_apart():
    tokens = [token("<answer>\n"), token("pos", neg=0.2, Neg=0.1, the=0.01), token("itive"), token("\n</answer>")]
    found = probabilities("positive", tokens, ["negative", "neutral", "positive"])
    assert found == {"negative": 0.3, "neutral": 0.01, "positive": 0.6}


def test_the_last_mention_is_the_answer():
    tokens = [token("red", blue=0.01), token(" it is: "), token("red", blue=0.3), token(".")]
    assert probabilities("red", tokens, ["blue", "red"]) == {"blue": 0.3, "red": 0.6}


def test_a_choice_letter_is_not_found_inside_the_closing_tag():
    tokens = [token("A", B=0.3), token("\n</"), token("answer", plan=0.1), token(">")]
    assert probabilities("A", tokens, ["a", "b"]) == {"a": 0.6, "b": 0.3}


def test_the_alternatives_need_not_include_the_chosen_token():
    assert probabilities("red", [alternatives("red", {"blue": 0.3})], ["blue", "red"]) == {"blue": 0.3, "red": 0.6}


def test_whole_labels_of_several_fields_stay_apart():
    tokens = [alternatives("very good", {"very good": 0.6, "very bad": 0.4}), token("True")]
    found = probabilities("very good", tokens, ["very bad", "very good"], sure=True)
    assert found == {"very bad": 0.4, "very good": 0.6}


@pytest.mark.parametrize(
    "tokens",
    [None, [TokenLogprob("very good", -0.1)], [token("other", ok=0.3)]],
    ids=["none", "no-alternatives", "not-in-the-reply"],
)
def test_tokens_that_do_not_tell_the_labels_apart_give_nothing(tokens):
    assert probabilities("very good", tokens, ["ok", "very bad", "very good"]) is None


def test_labels_that_share_a_first_token_part_at_a_later_one():
    tokens = [token("very", ok=0.3), token(" good", **{" bad": 0.2})]
    found = probabilities("very good", tokens, ["ok", "very bad", "very good"])
    assert found == {"ok": 0.3, "very bad": 0.12, "very good": 0.36}


def test_labels_that_cannot_be_told_apart_share_their_token_and_unseen_ones_the_least():
    found = probabilities("ok", [token("ok", card=0.3, um=0.02)], ["card_arrival", "card_lost", "ok", "pin", "top_up"])
    assert found == {"card_arrival": 0.15, "card_lost": 0.15, "ok": 0.6, "pin": 0.01, "top_up": 0.01}


@pytest.mark.parametrize("end", ["\n", "", '"}', "<|im_end|>"])
def test_a_label_that_begins_another_is_told_from_it_by_what_follows(end):
    first, labels = token("limit", pin=0.1), ["limit", "limit_change", "pin"]
    short = probabilities("limit", [first, token(end, _change=0.3)], labels)
    assert short == {"limit": 0.36, "limit_change": 0.18, "pin": 0.1}
    long = probabilities("limit_change", [first, token("_change", **{end: 0.3})], labels)
    assert long == {"limit": 0.18, "limit_change": 0.36, "pin": 0.1}


def test_whole_labels_are_taken_as_given_and_from_their_own_field():
    tokens = [token("limit", limit_change=0.4), alternatives("limit", {"limit": 0.9, "limit_change": 0.1})]
    prediction = dspy.Prediction(reasoning="Hm.", first="limit", second="limit", logprobs=tokens)
    found = [label_logprobs(prediction, name, ["limit", "limit_change"]) for name in ("first", "second")]
    assert [math.exp(each["limit_change"]) for each in found] == pytest.approx([0.4, 0.1])


class Route(dspy.Signature):
    text: str = dspy.InputField()
    state: Literal["completed", "complete_later", "open"] = dspy.OutputField()
    why: str = dspy.OutputField()


@pytest.mark.parametrize(
    ("adapter", "reply"),
    [
        (PlainAdapter(), " {}\nWhy: it was completed"),
        (dspy.XMLAdapter(), "<state>{}</state>\n<why>it was completed</why>"),
        (dspy.ChatAdapter(), "[[ ## state ## ]]\n{}\n\n[[ ## why ## ]]\ncompleted\n\n[[ ## completed ## ]]"),
        (dspy.JSONAdapter(), '{"state": "{}", "why": "it was completed"}'),
    ],
    ids=["plain", "xml", "chat", "json"],
)
def test_each_adapters_answer_is_found_though_the_label_recurs(adapter, reply):
    before, after = reply.split("{}")
    lead = before[-1]  # tokenizers join a space, a quote or a bracket to the next word
    steps = [{before[:-1]: 1.0}, {f"{lead}complete": 0.8, f"{lead}open": 0.2}, {"d": 0.75, "_": 0.25}]
    steps += [{word: 0.5, "open": 0.5} for word in re.findall(r"\w+|\W+", after)]

    def with_logprobs(number, handler):
        tops = [[{"token": text, "logprob": math.log(p), "bytes": None} for text, p in s.items()] for s in steps]
        body = handler.completion()
        body["choices"][0]["logprobs"] = {"content": [{**top[0], "top_logprobs": top} for top in tops]}
        return handler.send(200, body)

    with Server(lambda prompt: f"{before}completed{after}", fault=with_logprobs) as server:
        lm = server.lm()
        with dspy.context(lm=lm, adapter=adapter):
            prediction = dspy.Predict(Route, **logprob_settings(lm))(text="Done.")
    assert server.bodies[0]["top_logprobs"] == 20
    found = label_logprobs(prediction, "state", ["completed", "complete_later", "open"])
    assert [math.exp(value) for value in found.values()] == pytest.approx([0.6, 0.2, 0.2])


@pytest.mark.parametrize("seed", range(30))
def test_with_every_alternative_the_answers_probability_is_exact_and_none_is_lost(seed):
    rng = random.Random(seed)
    paths = {(*rng.choices(["ab", "cd", "ef"], k=rng.randint(1, 3)), "\n") for _ in range(12)}
    weights = {path: rng.random() for path in sorted(paths)}
    chosen = rng.choice(sorted(paths))

    def mass(*prefix):
        return sum(weight for path, weight in weights.items() if path[: len(prefix)] == prefix)

    tokens = []
    for depth, word in enumerate(chosen):
        start, joint = chosen[:depth], "_" * bool(depth)
        spell = {piece: joint + piece for piece in ("ab", "cd", "ef")} | {"\n": "\n"}
        top = {spell[piece]: mass(*start, piece) / mass(*start) for piece in spell if mass(*start, piece)}
        tokens.append(alternatives(spell[word], top | {"zz": 1e-9}))
    answer = "_".join(chosen[:-1])
    found = probabilities(answer, tokens, ["_".join(path[:-1]) for path in paths])
    assert found[answer] == pytest.approx(weights[chosen] / mass(), abs=1e-5)
    assert sum(found.values()) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("model", "settings", "alternatives"),
    [
        ("openai/gpt-4.1-mini", {}, 20),
        ("openai/gpt-4.1-mini", {"logprobs": True, "top_logprobs": 5}, 5),
        ("openai/gpt-4.1-mini", {"logprobs": False}, None),
        ("openai/gpt-5.1", {}, None),
        ("openai/gpt-5.1", {"reasoning_effort": "none"}, 20),
        ("hosted_vllm/qwen", {}, 20),
        ("anthropic/claude-haiku-4-5", {}, None),
        ("gemini/gemini-2.0-flash", {}, None),
        ("xai/grok-3", {}, None),
        ("ollama_chat/llama3", {}, None),
    ],
)
def test_only_models_that_give_logprobs_are_asked_for_them(model, settings, alternatives):
    expected = {"logprobs": True, "top_logprobs": alternatives} if alternatives else {}
    assert logprob_settings(dspy.LM(model, **settings)) == expected


def test_a_local_model_needs_no_asking():
    assert logprob_settings(LocalLM()) == {}


def test_an_apis_top_logprobs_rank_a_pool_fresh_or_cached():
    def with_logprobs(number, handler):
        query, body = items_in(handler.prompt)[1], handler.completion()
        doubt = (query + 1) / 100
        top = [(gold(query + 1), 1 - doubt), (gold(query), doubt)]
        first, second = ({"token": text, "logprob": math.log(p), "bytes": None} for text, p in top)
        body["choices"][0]["logprobs"] = {"content": [{**first, "top_logprobs": [first, second]}]}
        return handler.send(200, body)

    with Server(lambda prompt: in_format(prompt, gold(items_in(prompt)[1] + 1)), fault=with_logprobs) as server:
        lm = server.lm(logprobs=True, top_logprobs=5)
        fresh, cached = (compile_with(Feeder, lm, rows=make_rows(15), retriever="entropy") for _ in range(2))
    order = [int(demo["question"].split()[1]) for demo in fresh.retriever.spec.pool]
    assert order == sorted(order, reverse=True)
    assert (cached.retriever.spec.pool, cached.report.calls) == (fresh.retriever.spec.pool, 0)
    assert {body["top_logprobs"] for body in server.bodies} == {5}
