"""The trial that finds how a metric's state merges, and the merging itself."""

import inspect
from collections import deque, namedtuple

import keras
import numpy as np
import pytest

from distkeras.model import internals
from distkeras.model.metrics import replay, trial
from distkeras.model.metrics.plain_data import NotPlain, Outline, packed, unpacked
from distkeras.model.metrics.rebatching import in_full_batches
from distkeras.model.metrics.tally import MAXIMUM, MINIMUM, SUM, Entry, Kind, Replay, Tally, with_entries
from distkeras.model.variables import as_array
from distkeras.workers.stats import StepLog
from tests.model import own_metrics as own

LABELS, PREDICTIONS = np.random.default_rng(0).normal(size=(2, 6, 1)).astype("float32")
IN_VARIABLES = own.Moving, own.Slow, own.Last, own.Variance, own.Capped, own.Neighbour, own.TopTwo, own.Never


def updates(metric, *arguments):
    outline, tensors = Outline.of_call(list(map(keras.ops.convert_to_tensor, arguments or (LABELS, PREDICTIONS))), {})
    return trial.updates(metric, [trial.Call(outline, list(map(as_array, tensors)))])


@pytest.mark.parametrize(
    ("kind", "merges"),
    [
        (own.Total, [SUM]),
        (own.FromTen, [SUM]),
        (own.Hits, [SUM]),
        (own.Worst, [MAXIMUM]),
        (own.Negative, [MAXIMUM]),
        (own.Any, [MAXIMUM]),
        (own.Best, [MINIMUM]),
        (own.Mixed, [SUM, MAXIMUM, MINIMUM]),
    ],
)
def test_sums_maxima_and_minima_are_found(kind, merges):
    metric = kind()
    (rule,) = trial.rules_of(metric, updates(metric))
    assert list(rule.merges) == merges
    assert list(rule.start) == list(np.ravel(kind.first))


@pytest.mark.parametrize("kind", [*IN_VARIABLES, own.Lifelong, own.Median, own.CountsInPython])
def test_any_other_state_is_left_to_the_driver(kind):
    metric = kind()
    assert trial.rules_of(metric, updates(metric)) is None
    assert trial.is_savable(metric, updates(metric))


def test_state_in_another_object_or_in_a_closure_cannot_be_saved():
    errors = []

    class Enclosed(own.Median):
        def update_state(self, y_true, y_pred):
            errors.append(as_array(y_true - y_pred))

        def reset_state(self):
            errors.clear()

        def result(self):
            return float(np.median(errors)) if errors else 0.0

    for metric in (own.Boxed(), Enclosed()):
        assert trial.rules_of(metric, updates(metric)) is None
        assert not trial.is_savable(metric, updates(metric))


@pytest.mark.slow
def test_the_metrics_of_keras_are_all_sums_from_zero():
    needed = {"num_classes": 6, "target_class_ids": [0], "fn": keras.losses.mean_absolute_error}
    needed |= dict.fromkeys(["precision", "recall", "sensitivity", "specificity"], 0.5)
    labels = np.eye(6, dtype="float32")[np.arange(24) % 6]
    predictions = np.random.default_rng(0).dirichlet(np.ones(6), 24).astype("float32")
    kinds = [kind for kind in vars(keras.metrics).values() if isinstance(kind, type) and kind is not keras.Metric]
    for kind in kinds:
        parameters = inspect.signature(kind).parameters.values()
        names = [each.name for each in parameters if each.default is each.empty and each.name != "kwargs"]
        metric = kind(**{name: needed[name] for name in names})
        arguments = (labels.argmax(axis=1) if "Sparse" in kind.__name__ else labels), predictions
        if kind in (keras.metrics.Mean, keras.metrics.Sum):
            arguments = (predictions,)
        metric.update_state(*arguments)
        rules = trial.rules_of(metric, updates(metric, *arguments))
        assert rules and all(np.all(rule.merges == SUM) and not rule.start.any() for rule in rules), kind


def test_plain_data_comes_back_as_it_was():
    value = {
        "numbers": (1, 2.5, None, True, 2**62),
        3: [{"a", b"b"}, deque([1], 4), namedtuple("Pair", "x y")(1, ["list", []])],
        "arrays": [np.float32(1.5), np.arange(4, dtype="int16").reshape(2, 2), np.array(["é"])],
    }
    assert repr(unpacked(packed(value))[3][1:]) == repr(value[3][1:])
    assert repr(unpacked(packed(value["arrays"]))) == repr(value["arrays"])
    assert unpacked(packed(value | {"arrays": []})) == value | {"arrays": []}
    with pytest.raises(NotPlain, match="Box"):
        packed([own.Box()])


def test_a_tensor_keeps_its_type_and_its_mask():
    tensor = keras.ops.convert_to_tensor([1.5, 2.0], "bfloat16")
    internals.set_mask(tensor, keras.ops.convert_to_tensor([True, False]))
    back = unpacked(packed(tensor))
    assert back.dtype == tensor.dtype
    assert as_array(back).tolist() == [1.5, 2.0]
    assert as_array(internals.mask_of(back)).tolist() == [True, False]


def recorded(*errors):
    """A state with one batch for each array of errors."""
    entries = []
    for each in errors:
        call = packed([list(map(keras.ops.convert_to_tensor, [0 * each, each])), {}])
        entries += [Entry(Kind.UPDATE, 0, call), Entry(Kind.BATCH_END, data=b"%d" % len(each))]
    return with_entries(np.zeros(1), entries)


def replaying(metric):
    return Tally(np.zeros(1), np.array([SUM]), np.array([False]), [metric])


def test_the_parts_of_a_state_make_the_whole():
    tally = Tally(np.array([10, -np.inf]), np.array([SUM, MAXIMUM]), np.array([True, False]))
    parts = [tally.part(np.array([18, -3.0]), *ends) for ends in ((0, 0.25), (0.25, 1))]
    assert np.array(parts).tolist() == [[12, -3], [16, -3]]
    assert tally.merged([tally.empty(), *parts]).tolist() == [18, -3]
    tally, state = replaying(own.Last()), recorded(*np.arange(4.0).reshape(4, 1))
    parts = [list(tally.entries(tally.part(state, *ends))) for ends in ((0, 0.25), (0.25, 1))]
    assert list(map(len, parts)) == [1, 3]
    assert parts[0] + parts[1] == list(tally.entries(state))[::2]


def test_batches_are_cut_anew_across_the_ends_of_partitions():
    tally, rows = replaying(own.Last()), np.arange(14, dtype="float32")
    states = [recorded(rows[:4], rows[4:5]), recorded(rows[5:7]), recorded(rows[7:11], rows[11:])]
    entries = [entry for state in in_full_batches(tally, states, 4) for entry in tally.entries(state)]
    found = [as_array(unpacked(entry.data)[0][1]).tolist() for entry in entries]
    assert found == [each.tolist() for each in np.split(rows, [4, 8, 12])]


def test_a_running_total_stays_small_and_an_earlier_one_is_still_good():
    metric = own.Moving()
    tally = replaying(metric)
    replayer, totals = replay.Replayer(tally, [Replay(metric, is_savable=True)]), [tally.empty()]
    for step in range(40):
        totals.append(replayer.extended(totals[-1], recorded(np.full(20_000, step, "float32"))))
    assert max(total.nbytes for total in totals) < 1.1 * 2**20
    for steps in (40, 17):
        replayer.show(totals[steps].copy())
        assert float(metric.result()) == pytest.approx(sum(0.25 * k * 0.75 ** (steps - 1 - k) for k in range(steps)))


def test_the_log_of_steps_drops_updates_that_do_not_fit():
    tally = replaying(own.Last())
    log, again = StepLog(tally), StepLog(tally)
    for step in range(1, 41):
        log.add(step, 0.0, recorded(np.zeros(20_000 + step, "float32")))
    again.restore(log.records())
    assert again.records().metrics.nbytes < 1.1 * 2**22
    assert [entry.kind for entry in tally.entries(again.records().metrics[0])] == [Kind.DROPPED]
