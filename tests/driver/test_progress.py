import io
import logging
import re

import keras
import pytest

from distkeras.driver.reporting.progress import Progress
from distkeras.trainers import ADAG, AllReduce
from tests.support import blobs, classifier


def on_screen(printed):
    """The lines as a terminal or a notebook shows them: a carriage return writes over its line."""
    lines = []
    for line in printed.split("\n"):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        lines.append(shown.rstrip())
    return lines[:-1]


@pytest.mark.parametrize(("kind", "verbose"), [(AllReduce, 1), (ADAG, 2), (ADAG, 0)])
def test_each_validation_within_an_epoch_gets_a_line(kind, verbose, capsys, caplog):
    caplog.set_level(logging.INFO, "distkeras")
    options = {"num_workers": 2, "batch_size": 2, "num_epoch": 2, "validation_every": 20, "seed": 0}
    trainer = kind(classifier(), verbose=verbose, **options)
    trainer.simulate(blobs(60), validation=blobs(9))
    lines, validations = on_screen(capsys.readouterr().out)[1:], trainer.history.validations
    assert list(validations["rows"]) == [20, 40, 60, 80, 100, 120]
    within = [
        f"Epoch {row.rows // 60 + 1}/2, {row.rows % 60} of 60 rows, at {row.seconds:.1f} simulated s: "
        f"val_loss {row.val_loss:.4g}, val_accuracy {row.val_accuracy:.4g}"
        for row in validations.query("rows % 60 > 0").itertuples()
    ]
    assert [message for message in caplog.messages if " of 60 rows" in message] == within
    if not verbose:
        assert lines == []
        return
    assert (len(lines), lines[:2] + lines[3:5]) == (6, within)
    for epoch, line in enumerate(lines[2::3], 1):
        assert re.match(rf"Epoch {epoch}/2{': 100%' if verbose == 1 else ' at '}.* loss .* val_accuracy", line)


def test_the_validation_after_a_stop_within_an_epoch_is_shown_once(capsys):
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = batch == 6

    trainer = AllReduce(classifier(), num_workers=1, batch_size=4, validation_every=20, callbacks=[Stop()], seed=0)
    trainer.simulate(blobs(60), validation=blobs(9))
    assert list(trainer.history.validations["rows"]) == [20, 28]
    assert capsys.readouterr().out.count("val_loss") == 2


@pytest.mark.parametrize("verbose", [1, 2])
def test_an_event_reaches_a_buffered_log_at_once_and_the_logger_as_a_warning(verbose, monkeypatch, caplog):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(log := io.BytesIO(), "utf-8", newline=""))
    progress = Progress(verbose, epochs=1)
    progress.begin_epoch(0, rows=600)
    progress.event("The run went back.", routine=False)
    printed = log.getvalue().decode()
    progress.close()
    assert on_screen(printed) == ["The run went back."]
    assert ("Epoch 1/1:   0%" in printed.rpartition("\n")[2]) == (verbose == 1), "the bar is drawn again"
    assert caplog.record_tuples == [("distkeras", logging.WARNING, "The run went back.")]


def test_the_first_epochs_bar_does_not_count_the_time_of_loading(monkeypatch, capsys):
    """An asynchronous run begins its first epoch before any worker has its rows."""
    now = [0.0]
    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    progress = Progress(verbose=1, epochs=1)
    progress.begin_epoch(0, rows=600)
    now[0] += 58
    progress.loaded()
    now[0] += 2
    progress.end_epoch(0, 600, "2.0 s", {})
    assert "00:02<00:00, 300 rows/s" in capsys.readouterr().out.split("\r")[-1]
