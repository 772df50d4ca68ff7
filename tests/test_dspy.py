"""What we rely on in DSPy's internals. If a new DSPy fails here, `shotsmith/_dspy.py` is the file to mend."""

import ast
import asyncio
import json
import re
from pathlib import Path

import dspy
import pytest
from dspy.lm15 import Message, RateLimitError, Request
from scripted import Colour, Engine, Server

import shotsmith
from shotsmith import _dspy
from shotsmith.oracles.requests.scope import Scope


def model(reply=lambda prompt: "<answer>\nred\n</answer>", **settings):
    return dspy.LM("scripted/model", engine=Engine(reply), **settings)


def prepared(lm, prompt="Hi.", **options):
    return dspy.clients.execution.prepare(lm, prompt, options)


def test_no_other_module_imports_dspys_internals():
    public = ("dspy.lm15", "dspy.experimental")
    for path in Path(shotsmith.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and path.name != "_dspy.py":
                names = [node.module or ""] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
                assert not [name for name in names if name.startswith("dspy.") and name not in public], path


def test_no_other_module_names_dspys_private_methods_or_keys():
    private = re.compile(r'_call_p(re|ost)process|_engine_store|__dspy_|"_dspy_|[."](_compiled|_input_keys)\b')
    sources = Path(shotsmith.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text())] == ["_dspy.py"]


def test_the_private_keys_are_still_dspys():
    assert Colour.fields["answer"].json_schema_extra[_dspy.FIELD_SIDE] == "output"
    assert getattr(dspy.Example(a=1, b=2).with_inputs("a"), _dspy.INPUT_KEYS) == {"a"}
    assert getattr(dspy.ChainOfThought(Colour), _dspy.COMPILED) is False
    reasoner = dspy.ChainOfThought(Colour).predict.signature
    assert _dspy.OWN_RATIONALE in reasoner.fields["reasoning"].json_schema_extra
    asked = _dspy.asked_signature(dspy.XMLAdapter(), model(), {}, reasoner, {})
    assert next(iter(asked.output_fields.values())).json_schema_extra[_dspy.RENAMED_FROM] == "reasoning"


def test_every_call_looks_up_execute_anew(monkeypatch):
    def execute(lm, call):
        return _dspy.result_of(lm, call, [_dspy.send(other, each) for each in call.candidates()])

    async def aexecute(lm, call):
        return execute(lm, call)

    lm, other = model(), model(lambda prompt: "<answer>\nblue\n</answer>")
    monkeypatch.setattr(dspy.clients.execution, "execute", execute)
    monkeypatch.setattr(dspy.clients.execution, "aexecute", aexecute)
    assert lm("Hi.", n=2) == asyncio.run(lm.acall("Hi.")) * 2
    assert dspy.Predict(Colour)(question="item 1", lm=lm).answer == "blue"
    assert (len(lm.engine.prompts), len(other.engine.prompts)) == (0, 4)


def test_sending_is_one_request_with_no_retry_and_no_cache():
    def reply(prompt):
        if len(lm.engine.prompts) == 3:
            raise RateLimitError("Later.")
        return "yes"

    lm = model(reply)
    assert [_dspy.send(lm, prepared(lm)).text for _ in range(2)] == ["yes", "yes"]
    with pytest.raises(dspy.LMRateLimitError) as raised:
        _dspy.send(lm, prepared(lm))
    assert _dspy.is_retryable_lm_error(raised.value)
    assert (len(lm.engine.prompts), lm.num_retries) == (3, 3)


def test_a_result_that_we_cache_is_the_one_that_dspy_finds():
    lm, call = model(lambda prompt: "once"), prepared(model(), "Cache this.")
    assert _dspy.cached_result(lm, call) is None
    _dspy.cache_result(lm, call, _dspy.result_of(lm, call, [_dspy.send(lm, call)]))
    assert lm("Cache this.") == _dspy.cached_result(lm, call).outputs == ["once"]
    assert len(lm.engine.prompts) == 1


def test_a_value_handed_down_reaches_dspys_threads():
    with _dspy.handing_down(ours := Scope()), dspy.context(trace=[]):
        parallel = dspy.Parallel(num_threads=2, disable_progress_bar=True)
        assert parallel([(lambda: _dspy.inherited(), {})] * 2) == [ours, ours]
    assert _dspy.inherited() is None


def test_copies_of_an_lm_share_its_connection():
    lm, other = model(), model()
    assert _dspy.connection_id(lm) == _dspy.connection_id(lm.copy(temperature=1)) != _dspy.connection_id(other)


def test_a_prompt_rendered_and_parsed_by_parts_is_the_adapters_own():
    lm, adapter, inputs = model(cache=False), _dspy.adapter_in_force(), {"question": "item 1"}
    whole = adapter(lm, {}, Colour, [], inputs)
    asked = _dspy.asked_signature(adapter, lm, {}, Colour, inputs)
    request = _dspy.build_request(lm, prompt := adapter.format(asked, [], inputs), {})
    assert request == lm.engine.requests[0]
    assert [message["role"] for message in _dspy.prompt_to_openai_messages(prompt)] == ["system", "user"]
    response = _dspy.response_from_dict(_dspy.response_to_dict(lm(request)))
    assert _dspy.parse_response(adapter, asked, Colour, response) == whole == [{"answer": "red"}]


def test_the_price_table_is_read_as_dspy_reads_it():
    with Server(usage=(1000, 10)) as server:
        lm = server.lm(cache=False)
        response = lm(request := Request(lm.model, (Message.user("item 1"),)))
    route = _dspy.resolve(lm)
    entry = _dspy.model_info(route.provider, route.model)
    usd = 1000 * _dspy.rate(entry, "input_cost_per_token") + 10 * _dspy.rate(entry, "output_cost_per_token")
    estimate, _ = _dspy.estimate_cost(response, provider=route.provider, requested_model=route.model, request=request)
    assert estimate == pytest.approx(usd)


def test_the_small_helpers():
    assert _dspy.parse_value("3", int) == 3
    assert _dspy.serialize_for_json(("a", 1)) == ["a", 1]
    assert _dspy.generation_options(model(temperature=0.5), {"top_p": 0.9}).keys() >= {"temperature", "top_p"}
    assert json.loads(_dspy.dumps(_dspy.serialize_object({"a": (1, 2)}))) == {"a": [1, 2]}
    assert (_dspy.finite_seconds("inf"), _dspy.retry_after_seconds("2")) == (None, 2)
    assert _dspy.EFFORT_THINKING_BUDGETS["high"] > _dspy.EFFORT_THINKING_BUDGETS["low"]
