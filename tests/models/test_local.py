import asyncio
import copy
import gc
import pickle
import random
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import dspy
import numpy as np
import pytest
import torch
import transformers
from dspy.utils.exceptions import ContextWindowExceededError

from shotsmith import LocalLM, PlainAdapter
from shotsmith.errors import ModelError
from shotsmith.models.hardware import best_dtype, tune
from shotsmith.models.network import Query
from shotsmith.models.prefix_cache import PrefixCache
from shotsmith.models.sampling import Sampler
from shotsmith.models.sequential import SequentialNetwork
from shotsmith.models.tuning import TrainingPair
from shotsmith.oracles.requests.endpoint import identity

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
LABELS = ("very positive", "very negative", "positive", "positive enough overall", "negative")
DEMOS = [
    {"review": "A joy from start to end.", "mood": "very positive"},
    {"review": "Slow, and rather pointless.", "mood": "negative"},
    {"review": "The worst two hours of my life.", "mood": "very negative"},
]
REVIEWS = ["Wonderful.", "I walked out after ten minutes of it.", "Wonderful, in parts."]


class Mood(dspy.Signature):
    """Rate the review."""

    review: str = dspy.InputField()
    mood: Literal[LABELS] = dspy.OutputField()


def predict(lm, program, **inputs):
    with dspy.context(lm=lm, adapter=PlainAdapter()):
        return program(**inputs)


def label_logprobs(lm, demos, review):
    return [label.logprob for label in predict(lm, dspy.Predict(Mood), demos=demos, review=review).logprobs[0].top]


def together(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


class Reference:
    """Plain transformers, one sequence at a time."""

    def __init__(self, source):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
        texts = self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))])
        self.ends = [self.tokenizer.eos_token_id, *(i for i, text in enumerate(texts) if text.startswith("\n"))]

    @torch.no_grad()
    def label_logprobs(self, demos, review):
        prompt = PlainAdapter().prompt_text(Mood, demos, {"review": review})
        start, scores = len(self.tokenizer.encode(prompt)), []
        for label in LABELS:
            tokens = self.tokenizer.encode(f"{prompt} {label}")
            kept = len(tokens) - start + 1
            rows = self.model(torch.tensor([tokens]), logits_to_keep=kept).logits[0, -kept:].log_softmax(-1)
            score = sum(row[token] for row, token in zip(rows, tokens[start:], strict=False))
            scores.append(score + (rows[-1, self.ends].logsumexp(0) if label == "positive" else 0))
        return torch.stack(scores).log_softmax(0).tolist()

    def generate(self, prompt, count):
        tokens = self.tokenizer(prompt, return_tensors="pt")
        output = self.model.generate(**tokens, max_new_tokens=count, do_sample=False)
        return self.tokenizer.decode(output[0, tokens.input_ids.shape[1] :], skip_special_tokens=True)


@pytest.fixture(scope="module", params=[SMOL, GPT2])
def pair(request):
    return LocalLM(request.param, dtype="float32"), Reference(request.param)


@pytest.fixture(scope="module")
def lm():
    return LocalLM(SMOL, device="cpu", max_tokens=8)


@pytest.fixture(scope="module")
def save_tiny():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)

    def save(folder, kind="llama", seed=0, **settings):
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
        sizes |= {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "initializer_range": 0.3}
        config = transformers.AutoConfig.for_model(kind, **sizes | settings)
        config.eos_token_id = tokenizer.eos_token_id
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return LocalLM(folder, dtype="float32")

    return save


def test_label_scores_agree_with_plain_transformers(pair):
    lm, reference = pair
    checks = [(DEMOS, REVIEWS[0]), (DEMOS, REVIEWS[2]), (DEMOS[:1], REVIEWS[1])]
    expected = [reference.label_logprobs(*check) for check in checks]
    for _ in ("cold", "cached"):
        np.testing.assert_allclose(together(lambda check: label_logprobs(lm, *check), checks), expected, atol=2e-3)


def test_greedy_text_agrees_with_plain_transformers(pair):
    lm, reference = pair
    program = dspy.Predict("topic -> story", max_tokens=8)
    program.demos = [{"topic": "rain", "story": "It rained all week, and the river rose over the old bridge."}]
    topics = ["a dog", "a long voyage by sea"]
    stories = together(lambda topic: predict(lm, program, topic=topic).story, topics)
    prompts = [PlainAdapter().prompt_text(program.signature, program.demos, {"topic": topic}) for topic in topics]
    assert stories == [reference.generate(prompt, 8).partition("\nTopic:")[0].strip() for prompt in prompts]


def test_other_adapters_get_the_chat_template(pair):
    lm, reference = pair
    prompt = "Name a colour."
    if reference.tokenizer.chat_template:
        turns = [{"role": "user", "content": prompt}]
        prompt = reference.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    assert lm("Name a colour.", max_tokens=4) == [reference.generate(prompt, 4)]
    assert lm.history[-1]["usage"]["prompt_tokens"] == len(reference.tokenizer.encode(prompt))


@pytest.mark.parametrize(("kind", "settings"), [("mistral", {"sliding_window": 7}), ("qwen3", {"head_dim": 16})])
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_other_architectures_agree_on_a_prompt_of_several_passes(save_tiny, tmp_path, kind, settings, as_on_a_gpu):
    lm = save_tiny(tmp_path, kind, **settings)
    lm._checkpoint.load().network._store.fused |= as_on_a_gpu
    expected = Reference(tmp_path).label_logprobs(DEMOS * 15, REVIEWS[0])
    np.testing.assert_allclose(label_logprobs(lm, DEMOS * 15, REVIEWS[0]), expected, atol=2e-3)


UNPACKED = {
    "gemma2": {"head_dim": 8, "sliding_window": 7},
    "gemma4_text": {"head_dim": 8, "global_head_dim": 16, "sliding_window": 7, "hidden_size_per_layer_input": 4},
    "qwen3_5_text": {
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention"],
        **{
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
    },
    "gpt_oss": {"head_dim": 8, "sliding_window": 7, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 7},
    "mamba": {},
}


@pytest.mark.parametrize("kind", UNPACKED)
def test_models_that_cannot_be_packed_run_through_transformers(save_tiny, tmp_path, kind):
    lm, reference = save_tiny(tmp_path, kind, **UNPACKED[kind]).copy(max_tokens=5), Reference(tmp_path)
    assert isinstance(lm._checkpoint.load().network, SequentialNetwork)
    checks = [(DEMOS, REVIEWS[0]), (DEMOS, REVIEWS[1]), ([], REVIEWS[2])]
    scores = together(lambda check: label_logprobs(lm, *check), checks)
    np.testing.assert_allclose(scores, [reference.label_logprobs(*check) for check in checks], atol=2e-3)
    assert scores[::-1] == [label_logprobs(lm, *check) for check in reversed(checks)]

    program = dspy.Predict("topic -> story")
    expected = reference.generate(PlainAdapter().prompt_text(program.signature, [], {"topic": "rain"}), 5)
    assert predict(lm, program, topic="rain").story == expected.strip()
    texts = together(lambda rollout: lm("Hello", temperature=2.0, rollout_id=rollout)[0], [0, 1, 0])
    assert texts[0] == texts[2] != texts[1]


def test_a_model_without_a_cache_is_refused_when_it_loads(save_tiny, tmp_path):
    with pytest.raises(ModelError, match="returns no cache"):
        save_tiny(tmp_path, "openai-gpt").load()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_any_mix_of_queries_gets_the_answers_that_each_gets_alone(save_tiny, tmp_path, dtype, seed):
    save_tiny(tmp_path, "mistral", sliding_window=90, initializer_range=0.1)
    network, model = LocalLM(tmp_path, dtype=dtype)._checkpoint.load().network, Reference(tmp_path).model
    rng = random.Random(seed)
    preambles = [rng.choices(range(9), k=length) for length in (0, 20, 100)]
    queries = []
    for _ in range(12):
        preamble, item, written = rng.choice(preambles), rng.choice([1, 32, 33, 80]), rng.choice([0, 1, 40])
        tokens = preamble + rng.choices(range(2), k=item + written)
        queries.append(Query(tokens, rng.choice([[], [(1,), (1, 2), (3,)]]), len(preamble), written))

    def answers(queries):
        network.cache.clear()
        waiting, done = dict(enumerate(queries)), {}
        while waiting:
            places = list(waiting)
            done |= {places[index]: rows for index, rows in network.step(list(waiting.values())).items()}
            waiting = {place: query for place, query in waiting.items() if place not in done}
        return [done[place] for place in range(len(queries))]

    for query, rows in zip(queries, answers(queries), strict=True):
        if dtype == best_dtype("cpu"):
            np.testing.assert_array_equal(rows, answers([query])[0])
        for branch, row in zip([(), *query.branches], rows, strict=True):
            expected = model(torch.tensor([[*query.tokens, *branch]]), logits_to_keep=1).logits[0, 0].detach()
            np.testing.assert_allclose(row, expected, atol=1e-3 if dtype == "float32" else 0.1)


@pytest.mark.parametrize("published_in", [torch.bfloat16, torch.float32])
def test_tuning_for_speed_does_not_round_the_weights(save_tiny, tmp_path, published_in):
    save_tiny(tmp_path, "llama", initializer_range=0.1)
    model = Reference(tmp_path).model.to(published_in).float().requires_grad_(False)
    tokens = torch.arange(7)[None]
    expected = model(tokens).logits
    tune(model, pack=True)
    np.testing.assert_allclose(model(tokens).logits, expected, atol=1e-5)


def test_plain_prompts_can_go_in_the_chat_template(lm):
    chat = LocalLM(SMOL, device="cpu", chat_template=True)
    request, _, cue = PlainAdapter().prompt_text(Mood, DEMOS, {"review": "Fine."}).rpartition("\n")
    tokenizer = lm._checkpoint.vocabulary.tokenizer
    turns = tokenizer.apply_chat_template([{"role": "user", "content": request}], add_generation_prompt=True)
    expected = turns["input_ids"] + tokenizer.encode(cue)
    assert label_logprobs(chat, DEMOS, "Fine.") != label_logprobs(lm, DEMOS, "Fine.")
    assert chat.history[-1]["usage"]["prompt_tokens"] == len(expected)
    assert TrainingPair.of_text(chat, f"{request}\n{cue}", " positive").prompt == expected

    loaded = dspy.BaseLM.load_state(chat.dump_state(), allow_custom_lm_class=True)
    copies = [chat.copy(), pickle.loads(pickle.dumps(chat)), loaded]
    assert {identity(each) for each in copies} == {identity(chat)} != {identity(lm)}
    with pytest.raises(ModelError, match="no chat template"):
        LocalLM(GPT2, chat_template=True).load()


def test_a_template_neither_thinks_nor_tells_the_date(save_tiny, tmp_path):
    save_tiny(tmp_path)
    template = "{{ strftime_now('%d %B %Y') }}{% if enable_thinking is not false %} think{% endif %}"
    (tmp_path / "chat_template.jinja").write_text(template)
    lm = LocalLM(tmp_path)
    vocabulary = lm._checkpoint.vocabulary
    assert vocabulary.decode(vocabulary.encode_chat([{"role": "user", "content": "Hi"}])) == "01 January 2026"
    # Replies cached under the template's own defaults answered another prompt. Plain ones still hold.
    assert identity(lm) != (lm.model, lm.fingerprint)
    with dspy.context(adapter=PlainAdapter()):
        assert identity(lm) == (lm.model, lm.fingerprint)


def test_scores_do_not_depend_on_the_batch(lm):
    checks = [(DEMOS * 4, "Wonderful " * words) for words in (1, 40, 9)] + [(DEMOS[::-1], REVIEWS[1])]
    batched = together(lambda check: label_logprobs(lm, *check), checks)
    lm._checkpoint.load().network.cache.clear()
    alone = [label_logprobs(lm, *check) for check in reversed(checks)][::-1]
    np.testing.assert_allclose(batched, alone, rtol=0, atol=0)


@pytest.mark.parametrize("source", [SMOL, GPT2])
@pytest.mark.parametrize("prompt", [90, 130, 140], ids=["short item", "long item", "no reply"])
def test_generated_tokens_do_not_depend_on_the_batch_or_the_cache(source, prompt):
    def query(tokens):
        return Query(tokens, preamble=70, written=max(len(tokens) - prompt, 0))

    lm = LocalLM(source, device="cpu")
    network, tokens = lm._checkpoint.load().network, lm._checkpoint.vocabulary.encode("One, two, three. " * 30)[:140]
    network.cache.clear()
    (at_once,) = network.step([query(tokens)]).values()
    network.cache.clear()
    network.step([Query(tokens[:100], preamble=80)])  # the same tokens, split elsewhere
    network.step([Query(tokens[:135], preamble=70, written=15)])
    for end in range(130, 141):  # across a tile of keys, now alone and now beside another request
        queries = [query(each) for each in (tokens[:end], tokens[:70] + tokens[81:end])]
        by_token = network.step(queries[: 1 + end % 2])[0]
    np.testing.assert_allclose(by_token, at_once, rtol=0, atol=0)


def test_the_default_dtype_agrees_with_plain_transformers(pair):
    exact, reference = pair
    scores = label_logprobs(LocalLM(exact.source), DEMOS * 2, REVIEWS[1])
    np.testing.assert_allclose(np.exp(scores), np.exp(reference.label_logprobs(DEMOS * 2, REVIEWS[1])), atol=0.04)


def test_scores_hold_while_the_cache_evicts(save_tiny, tmp_path):
    lm = save_tiny(tmp_path)
    rng = random.Random(0)
    checks = [(rng.choices(DEMOS, k=4), rng.choice(REVIEWS)) for _ in range(24)]
    expected = together(lambda check: label_logprobs(lm, *check), checks)
    lm._checkpoint.load().network.cache = PrefixCache(200)
    np.testing.assert_allclose(together(lambda check: label_logprobs(lm, *check), checks), expected, atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_long_prompts_that_overfill_the_cache_are_computed_about_once(save_tiny, tmp_path, seed):
    network = save_tiny(tmp_path)._checkpoint.load().network
    network.cache = PrefixCache(3000)
    computed = []
    network.model.register_forward_pre_hook(lambda _, inputs: computed.append(inputs[0].shape[1]))
    rng = random.Random(seed)
    waiting = [(Query(rng.choices(range(1000), k=rng.randint(600, 1100))), rng.randint(10, 30)) for _ in range(6)]
    waiting = [(query, len(query.tokens) + reply) for query, reply in waiting]
    needed = sum(length for _, length in waiting)
    while waiting:
        for index in network.step([query for query, _ in waiting]):
            waiting[index][0].tokens.append(7)
        waiting = [(query, length) for query, length in waiting if len(query.tokens) < length]
    assert sum(computed) < 1.1 * needed


def test_the_cache_keeps_shared_prefixes_over_single_items():
    cache, prefix = PrefixCache(64), list(range(20))
    for tokens in [[*prefix, 100], [*prefix, 101], *([item] * 10 for item in range(200, 250))]:
        cache.begin_step()
        cache.claim(tokens, 0, 512)
    cache.begin_step()
    assert cache.claim([*prefix, 102], 0, 512).filled == len(prefix)


def test_a_stop_string_cuts_the_text(lm):
    (text,) = lm("Count to ten.")
    stop = text[len(text) // 2 :][:3]
    assert lm("Count to ten.", stop=[stop]) == [text[: text.index(stop)]]


def test_a_rationale_that_runs_out_still_gives_a_label(lm):
    prediction = predict(lm, dspy.ChainOfThought(Mood), review=REVIEWS[1])
    top = prediction.logprobs[0].top
    assert prediction.reasoning
    assert prediction.mood == max(top, key=lambda label: label.logprob).token
    assert sum(np.exp(label.logprob) for label in top) == pytest.approx(1)
    assert lm.history[-1]["usage"]["completion_tokens"] <= 8


def test_a_model_that_would_end_at_once_still_answers(save_tiny, tmp_path):
    lm = save_tiny(tmp_path).copy(max_tokens=4)
    head = lm._checkpoint.load().network.model.get_output_embeddings()
    end = torch.tensor([lm._checkpoint.vocabulary.tokenizer.eos_token_id])
    head.register_forward_hook(lambda _module, _inputs, logits: logits.index_fill(-1, end, 100))
    assert lm("Hello") == [""]
    assert predict(lm, dspy.Predict("question -> answer"), question="Why?").answer


def test_samples_follow_the_rollout_id_and_leave_global_state_alone(lm):
    warm = lm.copy(temperature=1.5, max_tokens=5)
    states = random.getstate(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
    texts = together(lambda rollout: warm("Tell a story.", rollout_id=rollout)[0], [0, 1, 2, 0])
    assert len(set(texts)) == 3
    assert texts[0] == texts[3] == asyncio.run(warm.acall("Tell a story.", rollout_id=0))[0]
    assert warm("Tell a story.", rollout_id=0, seed=7)[0] not in texts
    assert len(set(warm("Tell a story.", n=2))) == 2
    assert states == (random.getstate(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist())


def test_labels_are_sampled_above_temperature_zero(lm):
    def vote(rollout):
        return predict(lm, dspy.Predict(Mood, temperature=2.0, rollout_id=rollout), review="Fine.").mood

    assert len(set(together(vote, range(16)))) > 1


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ((1.0, None, None), [0.2, 0.5, 0.3]),
        ((0.5, None, None), [4 / 38, 25 / 38, 9 / 38]),
        ((1.0, 2, None), [0, 0.625, 0.375]),
        ((1.0, None, 0.7), [0, 0.625, 0.375]),
        ((1.0, None, 0.0), [0, 1, 0]),
    ],
)
def test_the_samplers_distribution(settings, expected):
    sampler = Sampler(*settings, seed=0)
    draws = [sampler.pick(np.log([0.2, 0.5, 0.3])) for _ in range(3000)]
    np.testing.assert_allclose(np.bincount(draws, minlength=3) / 3000, expected, atol=0.03)


def test_an_overflow_fails_alone(lm):
    with ThreadPoolExecutor(2) as pool:
        long, short = (pool.submit(label_logprobs, lm, [], text) for text in ("word " * lm.context_length, "Fine."))
    assert isinstance(long.exception(), ContextWindowExceededError)
    assert len(short.result()) == len(LABELS)


def test_copies_share_the_weights_and_the_last_one_frees_them(save_tiny, tmp_path):
    lm = save_tiny(tmp_path).copy(max_tokens=2)
    loaded = dspy.BaseLM.load_state(lm.dump_state(), allow_custom_lm_class=True)
    copies = [lm, copy.deepcopy(lm), pickle.loads(pickle.dumps(lm)), loaded]
    assert len({(each("Hello")[0], each.fingerprint, each._checkpoint.load()) for each in copies}) == 1
    batcher = lm._checkpoint.load()
    batcher._worker.submit(int).result()  # Its last step has returned.
    model = weakref.ref(batcher.network.model)
    del lm, loaded, copies, batcher
    gc.collect()
    assert model() is None


def test_rewritten_weights_are_a_new_model(save_tiny, tmp_path):
    old = save_tiny(tmp_path, seed=0)
    before = label_logprobs(old, [], "Fine.")
    new = save_tiny(tmp_path, seed=1)
    assert new.fingerprint != old.fingerprint
    assert label_logprobs(new, [], "Fine.") != pytest.approx(before, abs=0.01)
    assert label_logprobs(old, [], "Fine.") == pytest.approx(before, abs=1e-3)


def test_a_missing_model_is_a_model_error(tmp_path):
    for source in (tmp_path, tmp_path / "absent"):
        with pytest.raises(ModelError, match="cannot be loaded"):
            LocalLM(source)("Hello")


def test_torch_waits_for_a_request_and_work_in_flight_does_not_block_exit(save_tiny, tmp_path):
    save_tiny(tmp_path)
    script = f"""
import sys, threading, shotsmith
lm = shotsmith.LocalLM("local/" + {str(tmp_path)!r}, max_tokens=2)
assert "torch" not in sys.modules
lm("Hello")
def ask():
    while True:
        lm("Hello")
threading.excepthook = lambda _: None
for _ in range(4):
    threading.Thread(target=ask, daemon=True).start()
lm("Hello")
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
