"""What a run logs, and that no failure of MLflow ends it."""

import socket
import threading

import keras
import numpy as np
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.feature import VectorAssembler

from distkeras import Trainer
from distkeras.ml import KerasEstimator
from distkeras.trainers import DOWNPOUR
from tests.support import blobs, classifier, distance, frame, slow_except

X, Y = blobs(48)
OPTIONS = {"num_workers": 2, "batch_size": 4, "num_epoch": 2, "verbose": 0}


def runs(mlflow):
    return mlflow.search_runs(order_by=["start_time"], output_format="list")


def logged(mlflow, run, name):
    return {each.step: each.value for each in mlflow.MlflowClient().get_metric_history(run.info.run_id, name)}


@pytest.mark.parametrize("way", ["autolog", "callback"])
def test_a_run_logs_its_metrics_its_settings_and_the_model(mlflow, redis_url, way):
    if way == "autolog":
        mlflow.keras.autolog()
    callbacks = [mlflow.keras.MlflowCallback()] if way == "callback" else []
    trainer = DOWNPOUR(classifier(), callbacks=callbacks, redis_url=redis_url, **OPTIONS)
    trained = trainer.simulate((X, Y), validation=0.25)
    (run,) = runs(mlflow)
    assert (run.info.status, mlflow.active_run()) == ("FINISHED", None)
    assert mlflow.last_active_run().info.run_id == mlflow.last_logged_model().source_run_id == run.info.run_id
    for name in ("loss", "val_accuracy"):
        assert logged(mlflow, run, name) == pytest.approx(dict(enumerate(trainer.history.epochs[name])))
    wanted = {"trainer": "DOWNPOUR", "num_workers": "2", "seed": str(trainer.history.seed), "optimizer_beta_1": "0.9"}
    assert run.data.params.items() >= (wanted | {"communication_window": "5"}).items()
    assert "redis" not in str(run.data.params)
    assert distance(mlflow.keras.load_model(f"runs:/{run.info.run_id}/model"), trained) == 0
    served = mlflow.pyfunc.load_model(f"runs:/{run.info.run_id}/model")
    np.testing.assert_allclose(served.predict(X), trained(X), atol=1e-6)


def test_interventions_are_logged_also_when_the_run_fails(mlflow):
    def give_up(epoch, logs):
        for kind in ("intervention", "checkpoint", "intervention"):
            trainer.history.add("events", {"seconds": 2.0, "kind": kind, "detail": "Went back."})
        raise ZeroDivisionError

    mlflow.keras.autolog(log_models=False)
    trainer = DOWNPOUR(
        classifier(), callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=give_up)], seed=0, **OPTIONS
    )
    with pytest.raises(ZeroDivisionError):
        trainer.simulate((X, Y))
    (run,) = runs(mlflow)
    assert (run.data.metrics["interventions"], run.data.params["staleness_control"]) == (2, "True")
    text = mlflow.artifacts.load_text(f"{run.info.artifact_uri}/staleness_control.txt")
    assert text.splitlines() == ["intervention at 2.0 s: Went back."] * 2


@pytest.mark.slow
def test_a_run_by_steps_logs_the_option_and_counts_its_steps(mlflow):
    mlflow.keras.autolog(log_models=False, log_every_epoch=False, log_every_n_steps=2)
    Trainer(classifier(), steps_per_epoch=3, seed=0, **OPTIONS).simulate((X, Y))
    (run,) = runs(mlflow)
    assert run.data.params["steps_per_epoch"] == "3"
    assert sorted(logged(mlflow, run, "loss")) == [2, 4, 6]


def test_the_users_own_run_is_used_once_and_autologs_options_hold(mlflow):
    mlflow.keras.autolog(log_models=False, log_every_epoch=False, log_every_n_steps=4)
    with mlflow.start_run() as own:
        for seed in (1, 2):
            Trainer(classifier(), seed=seed, **OPTIONS).simulate((X, Y))
    first, second = runs(mlflow)
    assert first.info.run_id == second.data.tags["mlflow.parentRunId"] == own.info.run_id
    assert [run.data.params["seed"] for run in (first, second)] == ["1", "2"]
    assert sorted(logged(mlflow, second, "loss")) == [4, 8, 12]
    assert not mlflow.search_logged_models(output_format="list")


def test_nothing_is_logged_unasked_and_a_failure_to_log_loses_no_model(mlflow, monkeypatch):
    def refuse(*_, **__):
        raise OSError("no room")

    expected = Trainer(classifier(), seed=0, **OPTIONS).simulate((X, Y))
    assert not runs(mlflow)
    mlflow.keras.autolog()
    monkeypatch.setattr(mlflow.models.Model, "save", refuse)
    with pytest.warns(UserWarning, match=r"could not log the model.*no room"):
        assert distance(Trainer(classifier(), seed=0, **OPTIONS).simulate((X, Y)), expected) == 0


def test_one_parameter_or_metric_that_is_refused_loses_no_other(mlflow):
    def add(_, logs):
        logs.update({"hits@1": 1.0, "by_class": np.ones(3)})
        mlflow.log_metric("mine", 1.0)

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=add), mlflow.keras.MlflowCallback()]
    mlflow.keras.autolog(log_models=False)
    with mlflow.start_run(), pytest.warns(UserWarning) as caught:
        mlflow.log_params({"seed": 42, "optimizer_name": "mine"})
        trainer = Trainer(classifier(), seed=1, callbacks=callbacks, **OPTIONS)
        trainer.simulate((X, Y))
    said = sorted(str(each.message).split("'")[1] for each in caught if str(each.message).startswith("MLflow could"))
    assert said == ["by_class", "hits@1", "optimizer_name", "seed"]
    (run,) = runs(mlflow)
    assert run.data.params.items() >= {"seed": "42", "num_workers": "2", "optimizer_beta_1": "0.9"}.items()
    assert set(run.data.metrics) == {"loss", "accuracy", "mine"}
    assert logged(mlflow, run, "loss") == pytest.approx(dict(enumerate(trainer.history.epochs["loss"])))


class Outage:
    """Until it `is_over`, each call of the store fails or, if it `hangs`, waits until the outage ends."""

    def __init__(self, monkeypatch, hangs):
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        self.is_over, self.was_met, self._hangs = threading.Event(), threading.Event(), hangs
        self.is_over.set()
        for name in ("create_run", "get_run", "log_batch", "update_run_info"):
            monkeypatch.setattr(SqlAlchemyStore, name, self._guarded(getattr(SqlAlchemyStore, name)))

    def _guarded(self, method):
        def call(*args, **kwargs):
            if not self.is_over.is_set():
                self.was_met.set()
                if not (self._hangs and self.is_over.wait(120)):
                    raise ConnectionError("the store is away")
            return method(*args, **kwargs)

        return call

    def end(self, *_):
        assert self.was_met.wait(120)
        self.is_over.set()


def finish_sending():
    for thread in threading.enumerate():
        if thread.name == "distkeras-mlflow":
            thread.join(120)


@pytest.mark.parametrize("hangs", [False, True])
@pytest.mark.parametrize("begins", slow_except(["before", "on_train_begin", "on_train_end"], "on_train_begin"))
def test_a_store_that_stays_away_loses_no_model(mlflow, monkeypatch, compiled_once, begins, hangs):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    mlflow.keras.autolog(log_models=False)
    outage = Outage(monkeypatch, hangs)
    callbacks = [keras.callbacks.LambdaCallback(**{begins: lambda _: outage.is_over.clear()})]
    if begins == "before":
        outage.is_over.clear()
    trainer = Trainer(classifier(), callbacks=callbacks, **OPTIONS)
    with pytest.warns(UserWarning, match="has not answered for 1 s" if hangs else "could not.*the store is away"):
        assert trainer.simulate((X, Y)) is not None
    assert (len(trainer.history.epochs), mlflow.active_run()) == (2, None)
    outage.end()
    finish_sending()
    if hangs:  # it has all arrived in the end
        (run,) = runs(mlflow)
        assert (run.info.status, sorted(logged(mlflow, run, "loss"))) == ("FINISHED", [0, 1])


@pytest.mark.filterwarnings("ignore:MLflow could not")
@pytest.mark.parametrize("begins", ["before", "on_train_begin"])
def test_a_store_that_comes_back_gets_what_it_has_missed(mlflow, monkeypatch, begins):
    mlflow.keras.autolog(log_models=False)
    outage = Outage(monkeypatch, hangs=False)
    hooks = {begins: lambda _: outage.is_over.clear(), "on_train_end": outage.end}
    if begins == "before":
        outage.is_over.clear()
    Trainer(classifier(), callbacks=[keras.callbacks.LambdaCallback(**hooks)], **OPTIONS).simulate((X, Y))
    (run,) = runs(mlflow)
    assert (run.info.status, sorted(logged(mlflow, run, "loss"))) == ("FINISHED", [0, 1])
    assert run.data.params.keys() >= {"trainer", "optimizer_name"}


@pytest.mark.slow
def test_a_server_that_never_answers_is_not_waited_for(mlflow, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        mlflow.set_tracking_uri(f"http://127.0.0.1:{server.getsockname()[1]}")
        mlflow.keras.autolog(log_models=False)
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        with pytest.warns(UserWarning, match="has not answered for 1 s"):
            assert Trainer(classifier(), **OPTIONS).simulate((X, Y)) is not None
    finish_sending()


@pytest.mark.parametrize(("error", "status"), [(ZeroDivisionError, "FAILED"), (KeyboardInterrupt, "KILLED")])
def test_a_run_that_ends_early_says_how(mlflow, error, status):
    def stop(epoch, _):
        mlflow.log_metric("mine", epoch)
        if epoch:
            raise error

    mlflow.keras.autolog()
    with pytest.raises(error):
        Trainer(classifier(), callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=stop)], **OPTIONS).simulate((X, Y))
    (run,) = runs(mlflow)
    assert (run.info.status, mlflow.active_run()) == (status, None)
    assert run.data.metrics.keys() >= {"loss", "mine"}


def test_a_pipeline_goes_through_mlflow_and_back(mlflow, spark, tmp_path):
    data = frame(spark, label=Y, **dict(zip("abcd", X.T, strict=True)))
    assembler = VectorAssembler(inputCols=list("abcd"), outputCol="features")
    fitted = Pipeline(stages=[assembler, KerasEstimator(Trainer(classifier(), **OPTIONS))]).fit(data)
    with mlflow.start_run():
        uri = mlflow.spark.log_model(fitted, "pipeline", dfs_tmpdir=str(tmp_path), pip_requirements=[]).model_uri
    scored = mlflow.spark.load_model(uri, dfs_tmpdir=str(tmp_path)).transform(data)
    expected = fitted.stages[-1].keras_model.predict(X, verbose=0)
    np.testing.assert_allclose([row.probability for row in scored.collect()], expected, atol=1e-5)
