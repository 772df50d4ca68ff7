import pytest
from command import write_rows
from tiny_model import write_tiny_model

from shotsmith import LocalLM


@pytest.fixture
def run(shotsmith, tmp_path):
    write_tiny_model(tmp_path / "tiny")
    write_rows(tmp_path / "rows.csv", 15)
    return lambda *more: shotsmith("finetune", "rows.csv", "--model", "local/tiny", "--out", "o", "--epochs", 1, *more)


def test_it_estimates_then_tunes_and_tests_on_rows_held_out(run, tmp_path):
    estimate = run("--iterations", 2, "--dry-run", "--json").json["estimate"]
    assert not (tmp_path / "o").exists()
    ran = run("--iterations", 2, "--batch-size", 1, "--json")
    report = ran.json
    assert 10 < report["calls"] <= estimate["upper"]["calls"]
    assert (report["steps"][0]["rows"], report["test"]["rows"]) == (10, 5)
    assert report["steps"][1]["updates"] == report["steps"][0]["kept"]
    assert "95% intervals" in ran.err
    assert "over before" in ran.err

    refused = run()
    assert refused.status == 2
    assert "--overwrite" in refused.err

    weights = (tmp_path / "o/model.safetensors").read_bytes()
    assert run("--overwrite", "--full", "--max-calls", 0, "--cache-dir", "empty").status == 2
    assert (tmp_path / "o/model.safetensors").read_bytes() == weights

    cut = run("--overwrite", "--full", "--max-calls", 1, "--cache-dir", "empty")
    assert cut.status == 0
    assert "Run it again to resume" in cut.out
    LocalLM("o").load()
