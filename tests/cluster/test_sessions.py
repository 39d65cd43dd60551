"""Sessions of other kinds than the suite's own, each in a new process."""

import json
import os
import shutil

import pytest

from tests.support import run_python


@pytest.mark.slow
def test_executor_processes_without_the_environment_on_path(tmp_path, monkeypatch):
    code = """
        import json, keras
        from pyspark.sql import SparkSession, functions as F
        from distkeras import DistKerasError, Trainer
        from distkeras.trainers import ADAG

        spark = SparkSession.builder.master("local-cluster[2,1,1024]").config("spark.ui.enabled", "false").getOrCreate()
        x = F.array(*(F.randn(seed) for seed in range(4)))
        data = spark.range(640).select(x.alias("features")).withColumn("label", F.col("features")[0] > 0)

        class Twice(keras.layers.Layer):
            def call(self, x):
                return 2 * x

        dense = keras.layers.Dense
        model = keras.Sequential([keras.Input((4,)), Twice(), dense(99, "relu"), dense(99), dense(1, "sigmoid")])
        model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
        found = {"weight_bytes": 4 * model.count_params()}
        try:
            Trainer(model, num_workers=3).train(data)
        except DistKerasError as error:
            found["refusal"] = str(error)
        for name, kind in {"sync": Trainer, "async": ADAG}.items():
            trainer = kind(model, num_epoch=3, batch_size=8, verbose=0)
            trainer.train(data, validation=0.25)
            found[name] = trainer.history.epochs["val_accuracy"].iloc[-1]
            found[name + " bytes"] = list(trainer.history.workers["bytes_out"] / trainer.history.workers["steps"])
        print(json.dumps(found))
    """
    monkeypatch.delenv("PYSPARK_PYTHON", raising=False)
    programs = tmp_path / "bin"
    programs.mkdir()
    (programs / "python3").symlink_to(shutil.which("false"))  # what Spark would run, left to itself
    found = json.loads(run_python(code, cwd=tmp_path, PATH=f"{programs}:{os.environ['PATH']}").splitlines()[-1])
    assert "needs 3 task slots" in found["refusal"]
    assert "has 2 available" in found["refusal"]
    assert min(found["sync"], found["async"]) > 0.85
    assert found["sync bytes"] == pytest.approx([2 * found["weight_bytes"] * (2 - 1) / 2] * 2, rel=0.05)
