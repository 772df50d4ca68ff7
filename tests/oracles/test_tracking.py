"""A compile under the autolog of real MLflow, with its store in a file."""

import json
import re
from pathlib import Path

import dspy
import pytest
from contract import build, compile_with, every_optimizer, model
from scripted import Colour, Server, exact, make_rows

from shotsmith import Budget, ExemplarSet, Feeder, Race, ShotsmithError, __version__, compare


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("MLFLOW_ENABLE_ASYNC_TRACE_LOGGING", "false")
        folder = tmp_path_factory.mktemp("mlflow")
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
        patch.chdir(folder)
        yield


@pytest.fixture
def mlflow(store, tmp_path):
    import mlflow

    experiment = mlflow.create_experiment(tmp_path.name, artifact_location=str(tmp_path / "artifacts"))
    mlflow.set_experiment(experiment_id=experiment)
    mlflow.dspy.autolog(log_compiles=True)
    yield mlflow
    mlflow.dspy.autolog(disable=True)
    dspy.configure(track_usage=False)


def runs_in(mlflow):
    return mlflow.search_runs(output_format="list", order_by=["start_time"])


def traces_in(mlflow):
    return mlflow.search_traces(return_type="list", include_spans=False)


@every_optimizer
def test_a_compile_is_one_run_with_its_settings_scores_cost_and_result(kind, mlflow, tmp_path):
    with Server() as server:
        lm = server.lm(extra_headers={"X-Token": "header-secret"})
        compiled = compile_with(kind, lm, budget=Budget(calls=400), seed=3)
    (run,), report = runs_in(mlflow), compiled.report
    settings, figures = run.data.params, run.data.metrics

    assert (run.info.run_name, run.info.status, mlflow.active_run()) == (kind.__name__, "FINISHED", None)
    assert run.data.tags["shotsmith.version"] == __version__
    expected = {"model": lm.model, "k": "3", "seed": "3", "budget_calls": "400", "metric": "exact"}
    assert settings.items() >= expected.items()
    assert (figures["calls"], figures["tokens"]) == (server.count, report.tokens)
    assert figures["usd"] == pytest.approx(report.usd) and report.usd > 0
    assert (figures["score"], figures["gain_over_no_demos"]) == (report.score, report.gains["no demos"])
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "leader_score")
    assert sorted((each.step, each.value) for each in history) == [(p["calls"], p["score"]) for p in report.progress]

    files = Path(mlflow.artifacts.download_artifacts(run_id=run.info.run_id, dst_path=str(tmp_path / "fetched")))
    assert ExemplarSet.load(files / "exemplars.json").demos == ExemplarSet.from_program(compiled).demos
    assert json.loads((files / "report.json").read_text())["search"]["plans"] == report.plans
    assert "secret" not in "".join([str(settings), *(file.read_text() for file in files.iterdir())])
    assert not traces_in(mlflow)


def test_the_users_run_takes_the_first_compile_and_holds_the_next(mlflow):
    with mlflow.start_run(run_name="mine") as mine:
        for k in (2, 3):
            compile_with(Race, model(), k=k)
        assert mlflow.active_run().info.run_id == mine.info.run_id
    first, second = runs_in(mlflow)
    assert (first.info.run_name, first.data.params["k"], second.data.params["k"]) == ("mine", "2", "3")
    assert second.data.tags["mlflow.parentRunId"] == mine.info.run_id


def test_the_manuals_example_records_a_run(mlflow):
    """Its block is marked `py`, since the manual's own test would leave autolog on."""
    mlflow.dspy.autolog(disable=True)
    (code,) = re.findall(r"```py\n(.*?)```", (Path(__file__).parents[2] / "docs/reports.md").read_text(), re.DOTALL)
    with dspy.context(lm=model()):
        exec(code, {"metric": exact, "program": dspy.Predict(Colour), "trainset": make_rows(30)})
    assert [run.data.params["budget_calls"] for run in runs_in(mlflow)] == ["100"]


def test_a_compile_that_fails_ends_its_run_as_failed(mlflow):
    with Server(fault=lambda _, handler: handler.fail(401, "Bad key.")) as server, pytest.raises(ShotsmithError):
        compile_with(Race, server.lm())
    assert [run.info.status for run in runs_in(mlflow)] == ["FAILED"] and mlflow.active_run() is None


@pytest.mark.parametrize("broken", ["experiment", "artifacts"])
def test_a_store_that_fails_does_not_cost_the_result(broken, mlflow, tmp_path, caplog):
    if broken == "experiment":
        mlflow.delete_experiment(mlflow.get_experiment_by_name(tmp_path.name).experiment_id)
    else:
        (tmp_path / "artifacts").write_text("a file, where a folder must go")
    assert len(compile_with(Race, model()).demos) == 3
    assert "MLflow did not record" in caplog.text and mlflow.active_run() is None


@pytest.mark.parametrize("options", [{}, {"log_compiles": True, "disable": True}])
def test_without_log_compiles_nothing_is_recorded(options, mlflow):
    mlflow.dspy.autolog(**options)
    compile_with(Race, model())
    build(Feeder, lm=model()).mine(dspy.Predict(Colour), make_rows(8))
    assert not runs_in(mlflow) and not traces_in(mlflow)


def test_checks_are_traced_as_autolog_asks_and_a_dry_run_never_is(mlflow):
    program, lm = dspy.Predict(Colour), model()
    for _ in range(2):  # the second time, the cache answers
        compare({"p": program}, make_rows(2, 100), exact, lm=lm, progress=False)
    assert len(traces_in(mlflow)) == 4

    mlflow.dspy.autolog(log_traces_from_eval=False, log_traces_from_compile=True)
    compare({"p": program}, make_rows(2, 200), exact, lm=lm, progress=False)
    build(Race, lm=lm).estimate(dspy.ChainOfThought(Colour), make_rows(15))
    assert len(traces_in(mlflow)) == 4

    report = compile_with(Race, lm, checks=8).report
    assert len(traces_in(mlflow)) == 4 + report.checks


def test_dspys_own_optimizers_are_recorded_as_before_and_capped(mlflow):
    lm = model()
    with dspy.context(lm=lm), Budget(calls=50) as budget:
        dspy.BootstrapFewShot(exact, max_bootstrapped_demos=1).compile(dspy.Predict(Colour), trainset=make_rows(6))
    assert len(runs_in(mlflow)) == 1 and budget.spent.calls == len(lm.engine.prompts) > 0
