"""The page and the plot, on made-up results."""

import sys
from xml.etree import ElementTree

import numpy as np
from browser import MARKUP, in_browser, needs_chromium, table
from bs4 import BeautifulSoup

from shotsmith.benchmarks.methods import METHODS
from shotsmith.benchmarks.page import write_page
from shotsmith.benchmarks.plot import plot_svg
from shotsmith.benchmarks.results import BenchmarkSettings, Results, SeedResult


def made_up(calls_by_method, text="Who?", **fields):
    rng = np.random.default_rng(0)
    settings = BenchmarkSettings(task="trec", model=text, adapter="PlainAdapter", k=1, train_size=600, test_size=300)
    shared = {"usd": 0.25, "seconds": 2, "unanswerable": 0, "instructions": text, "demos": [{"question": text}]}
    runs = [
        SeedResult(
            method=method,
            planned_calls=calls or None,
            seed=seed,
            calls=calls,
            scores=(rng.random(300) < 0.4 + 0.03 * np.log1p(calls)).tolist(),
            pool_size=321 if method == "knn" else None,
            **shared,
        )
        for method, budgets in calls_by_method.items()
        for calls in budgets
        for seed in range(5)
    ]
    return Results(settings=settings, credit="Made up", runs=runs, **{"complete": True, **fields})


def crowded():
    searches = {name: [600] for name, method in METHODS.items() if method.plans_calls}
    return made_up({name: [0] for name in METHODS} | searches | {"race": [150, 600, 1200], "mipro": [600, 4800]})


def page_of(results, folder):
    write_page(results, folder / "report.html")
    return BeautifulSoup((folder / "report.html").read_bytes(), "html.parser")


def test_the_table_has_each_methods_figures(tmp_path):
    results = made_up({"knn": [0], "race": [1200]})
    page, knn = page_of(results, tmp_path), results.summary()[0]
    best, worst = table(page, ".figures")
    assert (best[0], best[3]) == ("race@1200", "1,200")
    assert worst[:3] == ["knn", f"{knn.score:.1%}", f"{knn.low:.1%} to {knn.high:.1%}"]
    assert worst[3:] == ["0", "", "5", f"±{knn.slice_deviation:.1%}", "321", "$1.25", "10 s"]
    assert len(page.select(".demos")) == 10
    assert "Made up" in page.text and "cut short" not in page.text
    assert not page.select("script, link, [src], [href]")


def test_methods_are_compared_in_pairs_on_the_seeds_that_they_share(tmp_path):
    results = made_up({"random": [0], "knn": [0], "race": [1200]})
    results.runs = [run for run in results.runs if run.method == "race" or (run.seed < 3) == (run.method == "random")]
    page, gain = page_of(results, tmp_path), results.gain("race@1200", over="random")
    lines = {name: cells for name, *cells in table(page, ".differences")}
    assert lines["race@1200"] == ["{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * each for each in gain)), ""]
    assert lines["knn"][0] == "" and lines["knn"][1].startswith("-")
    assert page.select_one(".differences b.ahead").text == f"{100 * gain.mean:+.1f}"
    assert len(table(page, "details .differences")[0]) == 4


def test_a_run_cut_short_is_marked_even_with_nothing_to_show(tmp_path):
    page = page_of(made_up({}, complete=False, missing=["race@600 (seed 0)"]), tmp_path)
    assert "cut short" in page.select_one(".cut").text and "race@600 (seed 0)" in page.text


def test_the_plot_stands_alone_and_names_each_panel_and_method():
    panels = {MARKUP + " $x$": crowded(), "b": made_up({"random": [0]}), "c": made_up({})}
    svg = ElementTree.fromstring(text := plot_svg(panels))
    assert svg.tag == "{http://www.w3.org/2000/svg}svg"
    assert {*panels, *METHODS, "200", "1,000", "5,000"} <= {each.text for each in svg.findall(".//{*}text")}
    assert text == plot_svg(panels)


def test_without_the_extra_the_page_has_its_table_and_says_how_to_get_the_plot(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    page = page_of(made_up({"race": [600]}), tmp_path)
    assert "shotsmith[bench]" in page.text and page.select(".figures") and not page.select("svg")


@needs_chromium
def test_markup_in_a_row_stays_text_in_a_browser(tmp_path):
    write_page(made_up({"race": [600]}, MARKUP), tmp_path / "report.html")
    page = in_browser(tmp_path / "report.html")
    assert page.title.text == "shotsmith bench: trec"
    assert not page.select("script, img")
    assert page.select_one(".demos td").text == page.select_one("dd").text == MARKUP
