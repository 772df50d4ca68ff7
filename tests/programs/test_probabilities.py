import math

import dspy
import pytest
from contract import compile_with
from dspy.lm15 import TokenLogprob, TopLogprob
from scripted import Server, gold, in_format, items_in, make_rows

from shotsmith import Feeder
from shotsmith.programs.probabilities import label_logprobs


def token(text, **others):
    return alternatives(text, {text: 0.6, **others})


def alternatives(text, top):
    return TokenLogprob(text, math.log(0.6), top=tuple(TopLogprob(t, math.log(p)) for t, p in top.items()))


def probabilities(answer, tokens, labels):
    found = label_logprobs(dspy.Prediction(answer=answer, logprobs=tokens), "answer", labels)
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
    assert probabilities("very good", tokens, ["very bad", "very good"]) == {"very bad": 0.4, "very good": 0.6}


@pytest.mark.parametrize(
    "tokens",
    [None, [token("very", ok=0.3), token(" good")], [TokenLogprob("very good", -0.1)], [token("other", ok=0.3)]],
    ids=["none", "shared-first-token", "no-alternatives", "not-in-the-reply"],
)
def test_tokens_that_do_not_tell_the_labels_apart_give_nothing(tokens):
    assert probabilities("very good", tokens, ["ok", "very bad", "very good"]) is None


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
