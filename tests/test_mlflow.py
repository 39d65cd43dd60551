"""Against a real local store."""

import numpy as np
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.feature import VectorAssembler

from distkeras import Trainer
from distkeras.ml import KerasEstimator
from distkeras.trainers import DOWNPOUR
from tests.support import blobs, classifier, distance, frame

X, Y = blobs(48)
OPTIONS = {"num_workers": 2, "batch_size": 4, "num_epoch": 2, "verbose": 0}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("MLFLOW_REQUIREMENTS_INFERENCE_TIMEOUT", "1")  # it loads the model in another process
        import mlflow

        folder = tmp_path_factory.mktemp("mlflow")
        mlflow.set_tracking_uri(f"sqlite:///{folder}/store.db")
        yield mlflow, folder


@pytest.fixture
def mlflow(store, request):
    mlflow, folder = store
    mlflow.set_experiment(experiment_id=mlflow.create_experiment(request.node.name, (folder / "files").as_uri()))
    yield mlflow
    mlflow.keras.autolog(disable=True)
    mlflow.end_run()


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
    for name in ("loss", "val_accuracy"):
        assert logged(mlflow, run, name) == pytest.approx(dict(enumerate(trainer.history.epochs[name])))
    wanted = {"trainer": "DOWNPOUR", "num_workers": "2", "seed": str(trainer.history.seed), "optimizer_beta_1": "0.9"}
    assert run.data.params.items() >= (wanted | {"communication_window": "5"}).items()
    assert "redis" not in str(run.data.params)
    assert distance(mlflow.keras.load_model(f"runs:/{run.info.run_id}/model"), trained) == 0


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
    monkeypatch.setattr(mlflow.keras, "log_model", refuse)
    with pytest.warns(UserWarning, match=r"could not log the model.*no room"):
        assert distance(Trainer(classifier(), seed=0, **OPTIONS).simulate((X, Y)), expected) == 0


def test_a_pipeline_goes_through_mlflow_and_back(mlflow, spark, tmp_path):
    data = frame(spark, label=Y, **dict(zip("abcd", X.T, strict=True)))
    assembler = VectorAssembler(inputCols=list("abcd"), outputCol="features")
    fitted = Pipeline(stages=[assembler, KerasEstimator(Trainer(classifier(), **OPTIONS))]).fit(data)
    with mlflow.start_run():
        uri = mlflow.spark.log_model(fitted, "pipeline", dfs_tmpdir=str(tmp_path), pip_requirements=[]).model_uri
    scored = mlflow.spark.load_model(uri, dfs_tmpdir=str(tmp_path)).transform(data)
    expected = fitted.stages[-1].keras_model.predict(X, verbose=0)
    np.testing.assert_allclose([row.probability for row in scored.collect()], expected, atol=1e-5)
