"""A local master on a machine with GPUs, which are mocked. Spark hands out none there."""

import json
import os

import pytest

from distkeras import backends
from distkeras.spark.session.detect import cluster_of
from tests.support import run_python

START = """
        import json, os, keras
        from pyspark.sql import SparkSession
        from distkeras import DistKerasError, Trainer, backends, doctor
        from distkeras.predictors import ModelPredictor

        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        builder = SparkSession.builder.master("local[3]").config("spark.ui.enabled", "false")
        rows = lambda: spark.range(0, 12, 1, 3).selectExpr("array(float(id / 12)) features", "float(id % 2) label")
"""


@pytest.mark.parametrize(("visible", "found", "wanted"), [("0,1", 2, 2), ("0,1", 0, 3), ("0,1,2,3", 4, 3), ("", 1, 3)])
def test_by_default_there_is_a_worker_for_each_gpu(spark, monkeypatch, visible, found, wanted):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(backends.load(), "gpus", lambda: found)
    cluster = cluster_of(spark)
    assert (cluster.workers(None, 5), cluster.elastic(None, 1, 5)) == (wanted, (wanted, wanted))
    assert cluster.workers(3, 5) == 3


def test_a_platform_whose_local_master_runs_tasks_that_ask_for_gpus_is_not_refused(spark, monkeypatch):
    cluster = cluster_of(spark)
    monkeypatch.setattr(cluster, "setting", {"task.resource.gpu.amount": "1"}.get)
    cluster.check_gpu_settings()


@pytest.mark.slow
def test_tasks_that_ask_for_gpus_are_refused_and_do_not_hang(tmp_path):
    code = """
        builder = builder.config("spark.executor.resource.gpu.amount", 2).config("spark.task.resource.gpu.amount", 1)
        spark = builder.getOrCreate()
        try:
            Trainer(model, seed=0).train(rows())
        except DistKerasError as error:
            print(json.dumps([str(error), [(each.topic, each.text) for each in doctor.check(spark).findings]]))
    """
    error, findings = json.loads(run_python(START + code, cwd=tmp_path, timeout=120).splitlines()[-1])
    assert "without the `resource.gpu` settings" in error
    assert findings == [["GPUs", error]]


@pytest.mark.slow
def test_each_worker_has_a_card_of_its_own_also_after_more_tasks_have_predicted(tmp_path):
    code = """
        def noting(name):
            def note(columns):
                from pyspark import TaskContext

                if TaskContext.get():
                    with open(f"{folder}/{name}-{os.getpid()}", "w") as file:
                        file.write(os.environ["CUDA_VISIBLE_DEVICES"])
                return columns

            return note

        spark, folder, backends.load().gpus = builder.getOrCreate(), os.getcwd(), lambda: 2
        ModelPredictor(model, preprocess=noting("predict")).predict(rows()).collect()
        for name in ("first", "second"):
            Trainer(model, preprocess=noting(name), seed=0, verbose=0).train(rows())
    """
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 0; echo 1\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    run_python(START + code, cwd=tmp_path, PATH=f"{tmp_path}:{os.environ['PATH']}")
    predict, first, second = (
        {path.name.partition("-")[2]: path.read_text() for path in tmp_path.glob(f"{name}-*")}
        for name in ("predict", "first", "second")
    )
    assert (sorted(predict.values()), sorted(first.values())) == (["0", "0", "1"], ["0", "1"])
    assert first == second
    assert not first.keys() & predict.keys()
