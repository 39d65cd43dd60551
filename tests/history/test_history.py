import json
import tracemalloc
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

from distkeras import DistKerasError, History
from distkeras.history import commit_log
from distkeras.protocol.centre import CommitRecord
from distkeras.trainers import ADAG, EnsembleTrainer
from tests.support import blobs, classifier

FIXTURE = Path(__file__).parent.parent / "fixtures" / "history-v1.json"
TABLES = ("epochs", "validations", "commits", "workers", "events")


@pytest.fixture(scope="module")
def history():
    (x, y), metrics = blobs(90), ["accuracy", keras.metrics.F1Score()]  # the second has a value for each class
    model = classifier(loss="categorical_crossentropy", metrics=metrics)
    trainer = ADAG(model, num_workers=3, batch_size=2, num_epoch=2, validation_every=30, seed=0)
    trainer.simulate((x, np.eye(3)[y]), validation=1 / 3)
    return trainer.history


def test_a_saved_history_loads_whole(history, tmp_path):
    history.save(tmp_path / "run.json")
    loaded = History.load(tmp_path / "run.json")
    for table in TABLES:
        pd.testing.assert_frame_equal(getattr(loaded, table), getattr(history, table), check_exact=True)
    for name in ("trainer", "seed", "simulated", "num_commits", "mean_staleness", "directions", "settings"):
        assert getattr(loaded, name) == getattr(history, name)
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


def test_format_version_3_opens():
    history = History.load(FIXTURE.with_name("history-v3.json"))
    assert (history.settings["workers"], history.settings["optimizer"], history.num_commits) == (2, "Adam", 2)


def test_format_version_2_opens():
    path = FIXTURE.with_name("history-v2.json")
    history, stored = History.load(path), json.loads(path.read_text())
    assert history.commits.to_dict("list") == stored["commits"]["columns"]
    assert history.workers["rows_taken"].sum() == history.commits.query("worker != owner")["rows"].sum() > 0


def test_format_version_1_still_opens():
    history = History.load(FIXTURE)
    stored = json.loads(FIXTURE.read_text())
    assert (history.trainer, history.seed, history.simulated, history.num_commits) == ("ADAG", 0, True, 4)
    assert [len(getattr(history, table)) for table in TABLES] == [2, 2, 4, 2, 1]
    assert history.epochs.to_dict("records") == stored["tables"]["epochs"]
    columns = stored["commits"]["columns"]
    assert history.commits[list(columns)].to_dict("list") == columns
    assert list(history.commits["owner"]) == columns["worker"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "not a whole file"),
        (lambda text: "[1]", "not a whole file"),
        (lambda text: text.replace('"scale"', '"other"'), "not a whole file"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "Upgrade distkeras"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(tmp_path, damage, message):
    (tmp_path / "run.json").write_text(damage(FIXTURE.read_text()))
    with pytest.raises(DistKerasError, match=message):
        History.load(tmp_path / "run.json")


@pytest.mark.slow
def test_millions_of_commits_take_bounded_memory_and_keep_every_worker():
    history, metrics = History(), np.zeros(2)
    for number in range(2_000_000):
        if number == 1_590_000:  # the log is about to be thinned out again
            tracemalloc.start()
        elif number == 1_610_000:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        history.commit_log.add(CommitRecord(number, number % 4, 1, 0.0, metrics, number, 0, staleness_steps=3))
    assert peak < 40e6
    assert (history.num_commits, history.mean_staleness) == (2_000_000, 3)
    assert commit_log.CAPACITY / 2 <= len(history.commits) <= commit_log.CAPACITY
    for _, own in history.commits.groupby("worker"):
        assert len(own) == len(history.commits) / 4
        assert len(set(np.diff(own["seconds"]))) == 1


def test_the_plots_show_the_history_and_say_that_time_is_simulated(history):
    curves, staleness = history.plot(), history.plot_staleness()
    assert [axes.get_ylabel() for axes in curves.axes] == ["loss", "accuracy"]
    training, validation = curves.axes[0].lines
    assert list(training.get_ydata()) == list(history.epochs["loss"])
    assert list(validation.get_xdata()) == [0.5, 1, 1.5, 2]
    assert sum(bar.get_height() for bar in staleness.axes[0].patches) == history.num_commits
    assert list(staleness.axes[2].lines[1].get_ydata()) == list(history.commits.query("worker == 1")["scale"])
    assert staleness.axes[1].get_xlabel() == "simulated time (s)"
    assert "simulated" in curves.get_suptitle()
    assert curves._repr_png_().startswith(b"\x89PNG")


def test_an_empty_history():
    assert all(getattr(History(), table).empty for table in TABLES)
    for plot in (History().plot, History().plot_staleness):
        with pytest.raises(DistKerasError, match="to plot"):
            plot()


def test_a_metric_that_is_named_like_a_column_gets_one_of_its_own():
    names = ["epoch", "seconds", "rows", "member", "train_rows"]
    model = classifier(metrics=["accuracy", *(keras.metrics.SparseCategoricalAccuracy(name=name) for name in names)])
    trainer = EnsembleTrainer(model, num_workers=2, num_ensembles=1, num_epoch=2)
    trainer.simulate(blobs(), validation=blobs(9))
    epochs = trainer.history.epochs
    assert epochs[["epoch", "rows", "member"]].values.tolist() == [[1, 50, 0], [2, 50, 0]]
    assert list(epochs["seconds"]) == list(trainer.history.validations["seconds"])
    for column in ("train_epoch", "train_seconds", "train_train_rows", "train_member", "train_rows"):
        assert list(epochs[column]) == list(epochs["accuracy"])
    assert list(epochs["val_rows"]) == list(epochs["val_accuracy"])
    assert [len(axes.lines) for axes in trainer.history.plot().axes] == [2] * 7
