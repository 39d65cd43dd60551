"""`steps_per_epoch`: an epoch is that many steps, and the next goes on through the rows."""

from collections import Counter

import keras
import numpy as np
import pytest
from pyspark.sql import functions as F

import distkeras
from distkeras import ClusterOptions, SimulatedCluster
from distkeras.driver.reporting.progress import Progress
from distkeras.errors import CheckpointError, DataError
from distkeras.history.history import History
from distkeras.layers import DynamicEmbedding
from distkeras.simulation.faults import Fault, FaultyCluster, Harm
from distkeras.simulation.state import Moment
from distkeras.trainers import DOWNPOUR, AllReduce, AveragingTrainer, DiLoCo, EnsembleTrainer, Forecast, SingleTrainer
from tests.support import assert_same_weights, blobs, classifier, distance, frame, slow_except

X, Y = blobs(203)
X[:, 3] = np.arange(203) / 256  # tells the rows apart
OPTIONS = {"steps_per_epoch": 4, "num_epoch": 3, "seed": 0, "verbose": 0}
SEEN = []
pytestmark = pytest.mark.filterwarnings("ignore:Skipped")


def noting(columns):
    SEEN.append(np.rint(columns["features"][:, 3] * 256).astype(int).tolist())
    return columns


def noted(kind, data=(X, Y), shuffle=True, cluster=None, **options):
    """The trainer after a simulated run, and the rows of each batch that a worker has trained on."""
    trainer = kind(classifier("sgd"), augment=noting, **OPTIONS | options)
    with pytest.MonkeyPatch.context() as patch:  # forget the checks before the run
        patch.setattr(Progress, "loaded", lambda _: SEEN.clear())
        trainer.simulate(data, shuffle=shuffle, cluster=cluster)
    return trainer, list(SEEN)


def fitted(batches, steps=4, make=classifier):
    model, rows = make(), ((X[batch], Y[batch]) for batch in batches)
    model.fit(rows, steps_per_epoch=steps, epochs=len(batches) // steps, shuffle=False, verbose=0)
    return model


def holed(bad):
    return np.where(np.isin(np.arange(len(X)), bad)[:, None], np.nan, X), Y


class Hooks(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.batches = []

    def on_train_batch_end(self, batch, logs=None):
        self.batches.append(batch)


@pytest.mark.parametrize("size", slow_except([7, 32, 500], 32))
def test_allreduce_equals_fit_on_the_same_batches(size):
    """With 7 the run uses a sample, with 32 nearly two passes, and with 500 each step has over two."""
    batches = noted(AllReduce, num_workers=1, global_batch_size=size)[1]
    order = np.ravel(batches)
    assert np.shape(batches) == (12, size)
    assert len(set(order[:203])) == len(order[:203])
    assert list(order[:7]) != list(range(7))
    trainer, expected = AllReduce(classifier(), num_workers=3, global_batch_size=size, **OPTIONS), fitted(batches)
    assert_same_weights(trainer.simulate((X, Y)), expected)
    np.testing.assert_allclose(trainer.history.epochs["loss"], expected.history.history["loss"], rtol=1e-5)


def test_spark_goes_through_the_first_rows_as_fit_does_and_callbacks_follow(spark, capsys):
    """The unused rows would be refused if they reached a worker."""
    hooks, schedule = Hooks(), keras.callbacks.LearningRateScheduler(lambda epoch: 0.01 / (1 + epoch))
    options = OPTIONS | {"callbacks": [hooks, schedule], "verbose": 2}
    trainer = AllReduce(classifier(), num_workers=2, batch_size=5, **options)
    trained = trainer.train(frame(spark, *holed(range(120, 203))), False, validation=frame(spark, X, Y))
    assert "4 steps an epoch" in capsys.readouterr().out
    expected, rows = classifier(), ((X[first:][:10], Y[first:][:10]) for first in range(0, 120, 10))
    logs = expected.fit(
        rows, steps_per_epoch=4, epochs=3, validation_data=(X, Y), callbacks=[schedule], shuffle=False, verbose=0
    )
    assert_same_weights(trained, expected)
    np.testing.assert_allclose(trainer.history.epochs["val_loss"], logs.history["val_loss"], rtol=1e-5)
    assert (hooks.params["steps"], hooks.batches) == (4, [0, 1, 2, 3] * 3)
    assert list(trainer.history.validations["rows"]) == [40, 80, 120]


@pytest.mark.parametrize(
    ("kind", "size"),
    slow_except([(AllReduce, 3), (AllReduce, 9), (AveragingTrainer, 3), (DiLoCo, 9)], (AllReduce, 3)),
)
@pytest.mark.usefixtures("compiled_once")
def test_resuming_with_more_epochs_gives_the_bits_of_the_longer_run(kind, size, tmp_path):
    def train(epochs, **more):
        trainer = kind(classifier(), num_workers=3, batch_size=size, **OPTIONS | {"num_epoch": epochs} | more)
        return trainer.simulate((X, Y), validation=0.1), list(trainer.history.epochs["val_loss"])

    train(1, checkpoint_dir=tmp_path)
    (resumed, losses), (whole, expected) = train(4, checkpoint_dir=tmp_path, resume=True), train(4)
    assert distance(resumed, whole) == 0
    assert losses == expected
    for other in (5, None):
        with pytest.raises(CheckpointError, match=rf"its steps_per_epoch differs \(4, not {other}\)"):
            train(5, checkpoint_dir=tmp_path, resume=True, steps_per_epoch=other)


@pytest.mark.parametrize("kind", slow_except([AllReduce, AveragingTrainer, DOWNPOUR], DOWNPOUR))
@pytest.mark.usefixtures("compiled_once")
def test_other_workers_resume_with_the_rows_that_come_next(kind, tmp_path):
    options, order, done = {"checkpoint_dir": tmp_path, "resume": True}, [], 0
    for epochs, workers, size in ((2, 3, 2), (3, 2, 7), (5, 2, 1)):
        trainer, batches = noted(kind, num_workers=workers, batch_size=size, num_epoch=epochs, **options)
        order.append({row for batch in batches for row in batch})
    (whole,) = noted(SingleTrainer, batch_size=120, steps_per_epoch=1, num_epoch=1)[1]
    assert order == [set(whole[done : (done := done + rows)]) for rows in (48, 56, 16)]
    assert list(trainer.history.epochs["rows"]) == [24, 24, 56, 8, 8]
    with pytest.raises(CheckpointError, match="its training rows differ"):
        noted(kind, (X, (Y + 1) % 3), num_workers=2, num_epoch=6, **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    slow_except(
        [
            (Forecast, {"communication_window": 1, "steps_per_epoch": 40}),
            (Forecast, {"overlap": True, "scale_learning_rate": True, "warmup_steps": 5}),
            (DOWNPOUR, {"communication_window": 3, "max_staleness": 1}),
            (AveragingTrainer, {"communication_window": "epoch"}),
            (DiLoCo, {"communication_window": 3, "overlap": True}),
            (EnsembleTrainer, {"num_ensembles": 1}),
        ],
        (Forecast, {"communication_window": 1, "steps_per_epoch": 40}),
    ),
)
def test_every_trainer_has_those_epochs_and_uses_no_row_before_its_turn(kind, options):
    hooks, steps = Hooks(), options.get("steps_per_epoch", 4)
    slow = SimulatedCluster(step_seconds=0.05, speeds=[1, 0.2, 1])
    trainer, batches = noted(kind, cluster=slow, num_workers=3, batch_size=2, callbacks=[hooks], **options)
    assert list(trainer.history.epochs["rows"]) == [6 * steps] * 3
    assert hooks.params["steps"] == max(hooks.batches) + 1 == steps
    uses = Counter(np.ravel(batches))
    assert uses.total() == 18 * steps
    assert set(uses.values()) == ({1} if steps == 4 else {3, 4})
    if steps == 40:
        assert trainer.history.workers["rows_taken"].sum() > 0
        assert len(uses) == 203


@pytest.mark.parametrize("every", slow_except([2, 50], 2))
def test_skipped_rows_are_made_up_for_from_the_table(every):
    bad = range(1, 203, every)
    trainer = AllReduce(classifier(), num_workers=2, batch_size=3, on_invalid="skip", **OPTIONS)
    trained = trainer.simulate(holed(bad), shuffle=False)
    assert_same_weights(trained, fitted(np.setdiff1d(np.arange(203), bad)[:72].reshape(12, 6)))
    assert list(trainer.history.events["kind"]) == ["more_rows"] * (every == 2) + ["skipped_rows"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AveragingTrainer, DOWNPOUR])
def test_workers_with_few_valid_rows_or_none(kind):
    options = {"num_workers": 3, "batch_size": 2, "on_invalid": "skip"}
    batches = noted(kind, holed([row for row in range(203) if row % 3 == 1 or 9 < row < 99]), False, **options)[1]
    valid = [row for row in range(203) if row % 3 != 1 and not 9 < row < 99]
    assert sorted(np.ravel(batches)) == sorted([r for r in valid if r % 3 == 0][:24] + [r for r in valid if r % 3][:24])
    trainer, batches = noted(kind, (X[:2], Y[:2]), num_workers=3, batch_size=5)
    assert Counter(np.ravel(batches)) == {0: 60, 1: 60}
    assert list(trainer.history.epochs["rows"]) == [40] * 3


@pytest.mark.slow
def test_an_invalid_row_is_named_by_its_position_in_the_table():
    def refusing(columns):
        if (columns["features"][:, 3] == 150 / 256).any():
            raise ValueError("no")
        return columns

    trainer = AllReduce(classifier(), num_workers=2, preprocess=refusing, **OPTIONS)
    with pytest.raises(DataError, match=r"row 150 \(from 0\) of the training data"):
        trainer.simulate((X, Y), validation=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("size", [5, 31])
@pytest.mark.parametrize("validation", [0.1, "column"])
def test_spilled_and_skipped_rows_give_one_model_on_spark_and_after_a_fault(spark, size, validation):
    def trainer(workers, **more):
        options = {"global_batch_size": size, "on_invalid": "skip", "validation_every": 25}
        return AllReduce(classifier(), num_workers=workers, **options, **more, **OPTIONS)

    rows = frame(spark, *holed(range(1, 203, 2)), number=np.arange(203))
    validation = F.col("number") % 10 == 0 if validation == "column" else validation
    expected, spilling = trainer(1).simulate(rows, validation=validation), ClusterOptions(memory_budget=1)
    on_spark = trainer(2, cluster=spilling)
    assert_same_weights(on_spark.train(rows, validation=validation), expected)
    assert ("more_rows" in list(on_spark.history.events["kind"])) == (size == 5)
    faulty = FaultyCluster(faults=[Fault(Harm.KILL, 1, Moment.EXCHANGE, 20)])
    assert_same_weights(trainer(4).simulate(rows, validation=validation, cluster=faulty), expected)
    assert faulty.fired


@pytest.mark.slow
def test_an_asynchronous_run_on_spark_resumes(spark, tmp_path):
    rows, options = frame(spark, X, Y), {"num_workers": 2, "batch_size": 4, "checkpoint_dir": tmp_path, "resume": True}
    for epochs in (2, 8):
        trainer = Forecast(classifier(), **OPTIONS | options | {"num_epoch": epochs, "seed": None})
        trainer.train(rows, validation=0.1)
    assert list(trainer.history.validations["rows"]) == list(range(32, 257, 32))
    assert "differ" not in " ".join(trainer.history.events["detail"])


@pytest.mark.slow
def test_a_sample_resumes_when_spark_gives_the_table_in_another_order(spark, tmp_path):
    def train(epochs, rows, validation):
        options = {"num_workers": 2, "batch_size": 3, "num_epoch": epochs, "checkpoint_dir": tmp_path, "resume": True}
        trainer = AllReduce(classifier(), **OPTIONS | options)
        trainer.train(rows, validation=validation)
        return trainer.history

    rows, is_held_out = frame(spark, X, Y, number=np.arange(203)), F.col("number") < 20
    first, turned = train(1, rows, is_held_out), rows.orderBy(F.desc("number"))
    relabelled = turned.withColumn("label", F.when(F.col("number") == 99, int(Y[99] + 1) % 3).otherwise(F.col("label")))
    for others in ((relabelled, is_held_out), (turned, F.col("number") >= 183)):
        with pytest.raises(CheckpointError, match="its training rows differ"):
            train(2, *others)
    resumed = train(2, turned, is_held_out)
    assert list(resumed.epochs["rows"]) == [24, 24]
    assert resumed.epochs["loss"][0] == first.epochs["loss"][0]
    assert "in another order" in resumed.events.set_index("kind")["detail"]["resume"]


def test_validations_are_plotted_at_their_epochs_after_a_resume_with_another_batch():
    history = History()
    for epoch, (rows, total) in enumerate([(24, 24), (56, 80), (8, 88)], 1):
        history.add_epoch(epoch, epoch, rows, {"loss": 1.0, "val_loss": 1.0})
        for done in (total - rows // 2, total):
            history.add("validations", {"seconds": epoch, "rows": done, "val_loss": 1.0})
    assert list(history.plot().axes[0].lines[1].get_xdata()) == [0.5, 1, 1.5, 2, 2.5, 3]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AllReduce, AveragingTrainer])
def test_a_run_that_needs_more_rows_only_when_it_is_resumed_has_the_bits_of_the_longer_one(kind, tmp_path):
    def train(epochs, **more):
        options = OPTIONS | {"num_epoch": epochs, "on_invalid": "skip"} | more
        trainer = kind(classifier(), num_workers=2, batch_size=3, **options)
        return trainer.simulate(holed(range(40, 150)), shuffle=False), trainer.history

    train(1, checkpoint_dir=tmp_path)
    (resumed, history), (whole, _) = train(3, checkpoint_dir=tmp_path, resume=True), train(3)
    assert distance(resumed, whole) == 0
    assert {"more_rows", "resume"} <= set(history.events["kind"])


@pytest.mark.slow
@pytest.mark.parametrize("harm", [Harm.KILL, Harm.WIPE_CENTRE, Harm.SHRINK])
def test_an_asynchronous_run_has_whole_epochs_through_faults(harm):
    faulty = FaultyCluster(faults=[Fault(harm, 1, Moment.COMMIT, 3)])
    trainer, batches = noted(DOWNPOUR, cluster=faulty, num_workers=3, batch_size=2, communication_window=2)
    assert faulty.fired
    assert list(trainer.history.epochs["rows"]) == [24] * 3
    assert len(set(np.ravel(batches))) == 72


def gathering():
    """Its loss depends on the order of the combined batch."""

    def loss(labels, predictions):
        labels, predictions = distkeras.all_gather(labels), distkeras.all_gather(predictions)
        losses = keras.losses.sparse_categorical_crossentropy(labels, predictions)
        return keras.ops.mean(keras.ops.cumsum(losses))

    return classifier(loss=loss, metrics=[])


@pytest.mark.slow
def test_a_batch_that_spans_two_passes_keeps_its_order():
    trainer = AllReduce(gathering(), num_workers=3, global_batch_size=8, **OPTIONS)
    expected = fitted(np.resize(np.arange(19), (12, 8)), make=gathering)
    assert_same_weights(trainer.simulate((X[:19], Y[:19]), shuffle=False), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AllReduce, AveragingTrainer, DOWNPOUR])
def test_a_table_has_the_ids_of_the_ragged_rows_that_were_used(kind, spark):
    keras.utils.set_random_seed(0)
    table, ids = DynamicEmbedding(3), [[row] * (1 + row % 3) for row in range(203)]
    layers = [keras.Input((None,), dtype="int64"), table, keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential([*layers, keras.layers.Dense(3, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    trained = kind(model, num_workers=2, batch_size=3, **OPTIONS).simulate(frame(spark, ids, Y))
    (used,) = noted(SingleTrainer, batch_size=72, steps_per_epoch=1, num_epoch=1)[1]
    assert {row.id for row in trained.layers[0].to_dataframe(spark).collect()} == set(used)


@pytest.mark.slow
def test_a_slow_worker_leaves_rows_out_and_the_scaled_rate_spans_the_steps():
    options = {"steps_per_epoch": 50, "min_share": 0.5, "scale_learning_rate": True}
    trainer = AllReduce(classifier(), num_workers=3, batch_size=6, **OPTIONS | options)
    trainer.simulate(blobs(5000), cluster=SimulatedCluster(step_seconds=0.05, speeds=[1, 0.2, 1]))
    first, slow, last = trainer.history.workers["rows"]
    assert 450 <= slow < first == last == 900
    assert " of 150." in " ".join(trainer.history.events["detail"])


@pytest.mark.parametrize("steps", [0, -1, 2.5, "3", True])
def test_the_option_is_checked(steps):
    with pytest.raises((ValueError, TypeError), match="steps_per_epoch"):
        AllReduce(classifier(), steps_per_epoch=steps)
