"""Trains on Fashion-MNIST on local Spark, then compares the four headline schemes: `python -m distkeras.demo`."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from pyspark.sql import SparkSession

from distkeras import datasets
from distkeras.analysis.compare import compare
from distkeras.centre.redis.server import find_program
from distkeras.errors import RunError
from distkeras.trainers import ADAG, AGN, DOWNPOUR, AllReduce


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m distkeras.demo", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("demo-output"), help="folder for the model and the plots")
    parser.add_argument("--epochs", type=int, default=6, help="of the first run; the comparison takes half as many")
    parser.add_argument(
        "--seeds", type=int, default=1, help="of the comparison; it takes 3 or more to choose a trainer"
    )
    options = parser.parse_args()
    folder: Path = options.output
    folder.mkdir(parents=True, exist_ok=True)

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    import keras

    spark = SparkSession.builder.master("local[2]").config("spark.ui.showConsoleProgress", "false").getOrCreate()
    train, test = datasets.fashion_mnist(spark)
    keras.utils.set_random_seed(0)
    dense = keras.layers.Dense
    model = keras.Sequential([keras.Input((784,)), dense(256, "relu"), dense(128, "relu"), dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])

    trainer = AllReduce(model, batch_size=64, num_epoch=options.epochs, seed=0, verbose=1)
    trainer.train(train, validation=test).save(folder / "model.keras")
    trainer.history.plot().savefig(folder / "history.png")
    print(f"Test accuracy: {trainer.history.epochs['val_accuracy'].iloc[-1]:.2%}")
    print(f"Saved {folder / 'model.keras'} and {folder / 'history.png'}\n")

    try:
        find_program()
    except RunError as error:
        print(f"The comparison with the asynchronous trainers is left out. {error}")
        return
    kinds = (AllReduce, DOWNPOUR, AGN, ADAG)
    trainers = {kind.__name__: kind(model, batch_size=64, num_epoch=max(1, options.epochs // 2)) for kind in kinds}
    comparison = compare(trainers, train, validation=test, seeds=range(options.seeds))
    comparison.plot().savefig(folder / "comparison.png")
    comparison.to_html(folder / "comparison.html")
    columns = ["final", "best", "seconds", "rows_per_second", "mean_staleness", "interventions"]
    print(f"\n{comparison.caption}\n{comparison.table[columns].round(3).to_string(na_rep='-', index_names=False)}")
    print(f"{comparison.verdict}\nSaved {folder / 'comparison.png'} and {folder / 'comparison.html'}")


if __name__ == "__main__":
    main()
