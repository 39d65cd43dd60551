import csv

import keras
import numpy as np
import pytest
from keras import callbacks, ops

from distkeras import DistKerasError, History, Trainer
from distkeras.driver.callbacks.hooks import acts_on
from distkeras.trainers import DOWNPOUR, AveragingTrainer
from tests.support import assert_same_weights, blobs, classifier, distance, frame, slow_except

X, Y = blobs(48)
MISLABELLED = X, (Y + 1) % 3  # validation on which every epoch is worse than the last


def against_fit(make_callbacks, epochs=4, spark=None):
    """Train with AllReduce and with `fit`, each with its own callbacks, and require the same model."""
    model, own, theirs = classifier(keras.optimizers.SGD(0.2, momentum=0.5)), make_callbacks(), make_callbacks()
    trainer = Trainer(model, num_workers=2, batch_size=6, num_epoch=epochs, callbacks=own)
    if spark:
        trained = trainer.train(frame(spark, X, Y), shuffle=False, validation=frame(spark, *MISLABELLED))
    else:
        trained = trainer.simulate((X, Y), shuffle=False, validation=MISLABELLED)
    model.fit(X, Y, 12, epochs, verbose=0, callbacks=theirs, validation_data=MISLABELLED, shuffle=False)
    assert_same_weights(trained, model)
    assert trained.history.history.keys() == model.history.history.keys()
    for name, values in model.history.history.items():
        np.testing.assert_allclose(trained.history.history[name], values, rtol=1e-4, err_msg=name)
    return trainer, trained, own, theirs


def test_early_stopping_restores_the_best_weights():
    trainer, trained, *_ = against_fit(lambda: [callbacks.EarlyStopping(patience=2, restore_best_weights=True)], 9)
    assert len(trainer.history.epochs) == 3
    assert trained.evaluate(*MISLABELLED, verbose=0)[0] == pytest.approx(trainer.history.epochs["val_loss"][0])


def test_learning_rates_reach_the_workers():
    def make():
        return [
            callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.7),
            callbacks.ReduceLROnPlateau("val_accuracy", 0.5, 1),
        ]

    assert float(against_fit(make)[1].optimizer.learning_rate) < 0.2 * 0.7**4 * 0.6


class Recorder(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.calls, self.losses = [], []

    def on_train_begin(self, logs=None):
        self.calls.append("begin")

    def on_epoch_begin(self, epoch, logs=None):
        self.calls.append(f"epoch {epoch}")

    def on_train_batch_begin(self, batch, logs=None):
        self.calls.append(f"({batch}")

    def on_train_batch_end(self, batch, logs=None):
        self.calls.append(f"{batch})")
        self.losses.append(logs["loss"])

    def on_test_end(self, logs=None):
        self.calls.append("tested")

    def on_epoch_end(self, epoch, logs=None):
        self.calls.append(f"end {epoch}")

    def on_train_end(self, logs=None):
        self.calls.append("done")


class Meddler(callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        self.model.optimizer.learning_rate = 0.05 * (batch + 1)

    def on_train_batch_end(self, batch, logs=None):
        self.model.stop_training = int(self.model.optimizer.iterations) == 10

    def on_epoch_end(self, epoch, logs=None):
        self.model.set_weights([weight * 0.5 for weight in self.model.get_weights()])


def test_users_callbacks_see_and_steer_what_they_would_in_fit(spark):
    _, trained, own, theirs = against_fit(lambda: [Recorder(), Meddler()], spark=spark)
    assert int(trained.optimizer.iterations) == 10
    assert own[0].calls == theirs[0].calls
    np.testing.assert_allclose(own[0].losses, theirs[0].losses, rtol=1e-5)


@pytest.mark.parametrize("kind", [Trainer, AveragingTrainer, DOWNPOUR])
def test_batch_hooks_fire_every_callback_steps_and_at_the_end_of_an_epoch(kind):
    recorder, window = Recorder(), {} if kind is Trainer else {"communication_window": 1}
    kind(classifier(), num_workers=2, batch_size=2, callbacks=[recorder], callback_steps=5, **window).simulate((X, Y))
    assert recorder.calls == ["begin", "epoch 0", "(0", "4)", "(5", "9)", "(10", "11)", "end 0", "done"]


@pytest.mark.parametrize("kind", slow_except([Trainer, DOWNPOUR], DOWNPOUR))
def test_checkpoints_and_logs_are_written(tmp_path, kind):
    listed = [
        callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"),
        callbacks.ModelCheckpoint(tmp_path / "best.keras", "val_accuracy", save_best_only=True),
        callbacks.CSVLogger(tmp_path / "log.csv"),
        callbacks.TensorBoard(tmp_path / "board", histogram_freq=1),
        callbacks.TerminateOnNaN(),
    ]
    trainer = kind(classifier(keras.optimizers.Adam(0.01)), num_workers=2, batch_size=4, num_epoch=3, callbacks=listed)
    trained = trainer.simulate((X, Y), validation=(X, Y))
    epochs = trainer.history.epochs

    saved = [keras.saving.load_model(tmp_path / f"{name}.keras") for name in (1, 3, "best")]
    assert saved[0].evaluate(X, Y, verbose=0)[0] == pytest.approx(epochs["val_loss"][0], rel=1e-5)
    assert int(saved[0].optimizer.iterations) > 0
    assert distance(saved[1], trained) == 0
    assert saved[2].evaluate(X, Y, verbose=0)[1] == pytest.approx(epochs["val_accuracy"].max())
    with open(tmp_path / "log.csv") as log:
        assert [float(row["val_loss"]) for row in csv.DictReader(log)] == list(epochs["val_loss"])
    assert board_scalars(tmp_path / "board" / "validation", "epoch_loss") == pytest.approx(list(epochs["val_loss"]))


def board_scalars(folder, tag):
    import tensorflow as tf

    events = [event for path in folder.glob("events*") for event in tf.compat.v1.train.summary_iterator(str(path))]
    return [float(tf.make_ndarray(v.tensor)) for event in events for v in event.summary.value if v.tag == tag]


def test_a_checkpoint_between_epochs_holds_the_weights_of_that_step(tmp_path):
    model = classifier("sgd")
    saving = callbacks.ModelCheckpoint(tmp_path / "{batch}.keras", save_freq=2)
    Trainer(model, num_workers=2, batch_size=6, callbacks=[saving]).simulate((X, Y), shuffle=False)
    steps = min(int(path.stem) for path in tmp_path.iterdir())  # early releases of Keras count one too few
    assert steps in (2, 4)
    model.fit(X[: 12 * steps], Y[: 12 * steps], batch_size=12, shuffle=False, verbose=0)
    assert_same_weights(keras.saving.load_model(tmp_path / f"{steps}.keras"), model)


def test_backup_and_restore_goes_on_from_the_epoch_that_was_reached(tmp_path):
    def train(epochs, listed):
        trainer = Trainer(classifier(), num_workers=2, batch_size=6, num_epoch=epochs, callbacks=listed, seed=1)
        return trainer.simulate((X, Y)), list(trainer.history.epochs["epoch"])

    train(1, [callbacks.BackupAndRestore(str(tmp_path), delete_checkpoint=False)])
    resumed, epochs = train(3, [callbacks.BackupAndRestore(str(tmp_path))])
    assert epochs == [2, 3]
    assert distance(resumed, train(3, [])[0]) == 0


def test_an_asynchronous_run_returns_the_model_at_which_it_was_stopped(spark):
    stopping = callbacks.EarlyStopping(patience=1)
    trainer = DOWNPOUR(classifier("sgd"), num_workers=2, batch_size=2, num_epoch=10**6, callbacks=[stopping])
    trained = trainer.train(frame(spark, X, Y), validation=frame(spark, *MISLABELLED))
    assert stopping.stopped_epoch == len(trainer.history.epochs) - 1
    assert trained.evaluate(*MISLABELLED, verbose=0)[0] == pytest.approx(trainer.history.epochs["val_loss"].iloc[-1])


def test_an_asynchronous_run_follows_the_learning_rate():
    freezing = callbacks.LearningRateScheduler(lambda epoch: 0.0 if epoch else 0.1)
    trainer = DOWNPOUR(
        classifier("sgd"), num_workers=2, batch_size=2, communication_window=1, num_epoch=3, callbacks=[freezing]
    )
    trainer.simulate((X, Y))
    moved = trainer.history.commits["staleness_distance"]
    assert moved[:24].max() > 0
    assert moved[30:].max() == 0


def test_an_asynchronous_run_refuses_a_callback_that_changes_the_weights():
    meddler = Meddler()
    meddler.on_train_batch_end = lambda batch, logs: None  # which might stop the run first
    with pytest.raises(DistKerasError, match="A callback changed the model"):
        DOWNPOUR(classifier(), num_workers=2, batch_size=2, num_epoch=2, callbacks=[meddler]).simulate((X, Y))


def test_what_callbacks_log_is_in_the_history_its_file_and_a_checkpoint(tmp_path, capsys):
    def log(epoch, logs):
        counts[0] += 1
        logs.update(val_f1=np.float32(epoch / 4), counts=counts, note="fine", rows=7, accuracy=ops.ones(()))
        if epoch == 1:
            logs.update(ragged=[[1], [2, 3]], parts={1: np.int64(2)}, thing=range(2))

    def train(epochs):
        listed = [callbacks.LambdaCallback(on_epoch_end=log), callbacks.LearningRateScheduler(lambda _: 0.5)]
        options = {"checkpoint_dir": tmp_path / "kept", "resume": True, "verbose": 2, "callbacks": listed}
        trainer = Trainer(classifier("sgd"), num_workers=1, num_epoch=epochs, **options)
        trainer.simulate((X, Y))
        return trainer.history

    counts = np.zeros(2, int)
    train(2)
    history = train(3)
    history.save(tmp_path / "history.json")
    assert "val_f1 0.5" in capsys.readouterr().out.splitlines()[-1]
    for epochs in (history.epochs, History.load(tmp_path / "history.json").epochs):
        assert list(epochs["val_f1"]) == [0, 0.25, 0.5]
        assert [each.tolist() for each in epochs["counts"]] == [[1, 0], [2, 0], [3, 0]]
        assert list(epochs.loc[0, ["rows", "train_rows", "accuracy", "learning_rate", "note"]]) == [
            48,
            7,
            1,
            0.5,
            "fine",
        ]
        assert list(epochs["thing"].isna()) == [True, False, True]
        assert (epochs["thing"][1], epochs["parts"][1], len(epochs["ragged"][1])) == ("range(0, 2)", {"1": 2}, 2)
    history.plot()


def test_test_batch_hooks_fire_once_around_a_validation():
    calls = []
    listening = callbacks.LambdaCallback(
        on_test_batch_begin=lambda batch, logs: calls.append(batch),
        on_test_batch_end=lambda batch, logs: calls.extend([batch, logs["loss"]]),
    )
    trainer = Trainer(classifier("sgd"), num_workers=2, batch_size=5, callbacks=[listening])
    trainer.simulate((X, Y), validation=(X, Y))
    assert calls == [0, 4, trainer.history.epochs["val_loss"][0]]


def test_only_callbacks_that_act_on_batches_stop_the_workers(tmp_path):
    class Saving(callbacks.ModelCheckpoint):
        pass

    path, hooks = tmp_path / "model.keras", ["on_batch_end", "on_train_batch_end"]
    idle = [Saving(path), callbacks.TerminateOnNaN(), callbacks.SwapEMAWeights(), callbacks.LambdaCallback()]
    busy = [Saving(path, save_freq=3), callbacks.LambdaCallback(on_batch_end=print), Recorder()]
    assert [acts_on(each, hooks) for each in (*idle, *busy)] == [False] * 4 + [True] * 3
