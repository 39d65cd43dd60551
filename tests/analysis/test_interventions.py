"""How plots, tables and verdicts show what staleness control did. The histories are made up, to know the places."""

import numpy as np
import pandas as pd
import pytest

from distkeras import Comparison, History
from distkeras.analysis.storage import Run
from distkeras.analysis.sweep import Sweep
from distkeras.protocol.centre import CommitRecord

GOOD, DIP, FALL = [0.1, 0.7, 0.8, 0.8, 0.8], [0.1, 0.7, 0.2, 0.8, 0.8], [0.1, 0.7, 0.2, 0.2, 0.2]


def history_of(values, *interventions, collapse=None, seed=0, trainer="DOWNPOUR"):
    """An epoch has 100 rows and two validations. From one to the next, training takes 8 s and validating 2 s."""
    history = History(trainer=trainer, seed=seed)
    history.directions = {"val_accuracy": True}
    for step, value in enumerate(values):
        place = {"seconds": 10.0 * step, "rows": 50 * step, "validation_seconds": 2.0 * step}
        history.add("validations", place | {"val_accuracy": value})
        if step:
            history.commit_log.add(CommitRecord(step, step % 2, 50, 10.0 * step, np.zeros(2), step, 0, 1))
        if step and step % 2 == 0:
            history.add_epoch(step // 2, 10.0 * step, 100, {"loss": 1 - value, "accuracy": value})
    history.add("workers", {"bytes_in": 0, "bytes_out": 0})
    history.add("events", {"seconds": 1.0, "kind": "recovery", "detail": ""})
    history.add("events", *({"seconds": seconds, "kind": "intervention", "detail": ""} for seconds in interventions))
    if collapse:
        history.add("events", {"seconds": collapse, "kind": "collapse", "detail": ""})
    return history


def marked(axes, kind="intervention"):
    return [x for line in axes.lines if line.get_gid() == kind for x in line.get_xdata()]


def texts(legend):
    return [text.get_text() for text in legend.texts]


@pytest.fixture
def comparison():
    def seeds(*runs):
        for seed, run in enumerate(runs):
            run.history.seed = seed
        return runs

    runs = {
        "sync": seeds(*(Run(history_of(GOOD, trainer="AllReduce")) for _ in range(3))),
        "mixed": seeds(Run(history_of(DIP, 5, 25)), Run(history_of(GOOD[:2], 15), "gave up"), Run(history_of(GOOD, 5))),
        "published": seeds(*(Run(history_of(FALL, collapse=15, trainer="AGN")) for _ in range(3))),
        "healthy": seeds(*(Run(history_of(GOOD, trainer="ADAG")) for _ in range(3))),
    }
    return Comparison(runs, "val_accuracy")


def test_a_runs_plots_mark_each_intervention_also_when_it_is_loaded(tmp_path):
    history_of(DIP, 5, 25, 45).save(tmp_path / "run.json")  # the last is in an epoch that did not end
    history = History.load(tmp_path / "run.json")
    assert history.num_interventions == 3
    curves, (steps, distance, scale) = history.plot().axes, history.plot_staleness().axes
    assert [marked(axes) for axes in curves] == [[0.25, 1.25, 2.25]] * 2
    assert texts(curves[0].get_legend()) == ["training (epoch's mean)", "intervention"]
    assert [marked(axes) for axes in (steps, distance, scale)] == [[], [5, 25, 45], [5, 25, 45]]
    assert texts(distance.get_legend()) == ["intervention"]


def test_a_mark_needs_no_validation_and_no_commit():
    history = History(trainer="DOWNPOUR")
    history.add("events", {"seconds": 5.0, "kind": "collapse", "detail": ""})
    assert marked(history.plot_staleness().axes[1], "collapse") == [5]
    history.add_epoch(3, 20.0, 100, {"loss": 1.0})
    assert marked(history.plot().axes[0], "collapse") == [2.25]


def test_the_table_and_the_verdict_say_which_runs_were_helped(comparison, tmp_path):
    assert comparison.table["interventions"].tolist() == [0, 4 / 3, 0, 0]
    assert comparison.table["status"].tolist() == ["ok", "diverged (1 of 3)", "collapsed", "ok"]
    assert comparison.verdict.endswith(
        "published: collapsed. "
        "Staleness control helped mixed with seeds 0, 2: it went back 3 times in all, and its times include that. "
        "Staleness control did not save mixed with seed 1, though it went back once. "
        "Without staleness control, published collapsed with every seed."
    )
    assert "<td>2, 1, 1</td>" in comparison._repr_html_()
    comparison.save(tmp_path / "saved.json")
    loaded = Comparison.load(tmp_path / "saved.json")
    pd.testing.assert_frame_equal(loaded.table, comparison.table)
    assert repr(loaded) == repr(comparison)


@pytest.mark.parametrize(
    ("history", "status", "sentence"),
    [
        (history_of(DIP, 25), "ok", "helped one: it went back once"),
        (history_of(DIP, 15), "collapsed", "did not save one, though"),
        (history_of([0.1] * 5, 15), "did not learn", "did not save one, though"),
        (history_of(GOOD, collapse=5), "collapsed", "Without staleness control, one collapsed."),
    ],
)
def test_only_a_fall_that_was_taken_back_is_no_collapse(history, status, sentence):
    result = Comparison({"one": [Run(history)]}, "val_accuracy")
    assert result.table["status"].item() == status
    assert sentence in result.verdict
    assert result.table["seconds"].item() == 32, "only validation is taken off the clock"


def test_the_comparisons_plot_marks_them_on_both_axes(comparison):
    figure = comparison.plot()
    by_time, by_rows = figure.axes
    assert (marked(by_time), marked(by_time, "collapse")) == ([4, 20, 13, 4], [12] * 3)
    assert (marked(by_rows), marked(by_rows, "collapse")) == ([25, 125, 50, 25], [75] * 3)
    assert texts(figure.legends[0])[4:] == ["target", "intervention", "collapse"]


def test_a_sweep_marks_them_in_their_cells(comparison):
    grid = Sweep(comparison, [(8, 1), (8, 5), (2, 1), (2, 5)])
    figure = grid.plot("interventions")
    cells = {line.get_gid(): np.rint(line.get_xydata()).tolist() for line in figure.axes[0].lines}
    assert cells == {"intervention": [[1, 0]] * 4, "collapse": [[0, 1]] * 3}
    assert texts(figure.legends[0]) == ["intervention", "collapse"]
