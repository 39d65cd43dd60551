"""A driver is killed while it writes a checkpoint, and another process goes on."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from distkeras.trainers import DOWNPOUR, AllReduce, AveragingTrainer
from tests.faults import assert_counted, assert_identical, counting, counting_data, events, sensitive, sensitive_data
from tests.support import ROOT, eventually, has_ended

KINDS = (AllReduce, AveragingTrainer, DOWNPOUR)


def trainer_and_data(spark, kind, folder, **options):
    options |= {"num_epoch": 4, "checkpoint_dir": folder / kind.__name__}
    if kind is DOWNPOUR:
        return counting(kind, folder, **options), counting_data(spark)
    return sensitive(kind, folder, **options), sensitive_data(spark)


def doomed_driver(folder):
    """Runs all three, on a master that tries no task twice. Each halts in the middle of its third checkpoint."""
    import threading
    import time

    from pyspark.sql import SparkSession

    from distkeras.checkpoints import format
    from tests.faults import striking
    from tests.support import WARM_WORKERS

    def halting(checkpoint):
        for number, piece in enumerate(encode(checkpoint)):
            if checkpoint.position.epoch == 3 and number == 9:
                halted.release()
                time.sleep(300)
            yield piece

    encode, format.encode, halted = format.encode, halting, threading.Semaphore(0)
    spark = SparkSession.builder.master("local[6]").config(map={**WARM_WORKERS, "spark.ui.enabled": "false"})
    spark = spark.getOrCreate()
    for kind in KINDS:
        trainer, data = trainer_and_data(spark, kind, folder)
        with striking(folder, "step", psutil.Process.kill if kind is AllReduce else id, passes=9):
            threading.Thread(target=trainer.train, kwargs=data, daemon=True).start()
            assert halted.acquire(timeout=200)
    print("halted", flush=True)
    time.sleep(300)


@pytest.mark.slow
def test_two_epochs_a_new_process_and_two_more_equal_four(spark, tmp_path):
    command = [sys.executable, "-m", __name__, str(tmp_path)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as driver:
        try:
            assert driver.stdout.readline() == b"halted\n"
            children = psutil.Process(driver.pid).children(recursive=True)
            names = [child.name() for child in children]
        finally:
            driver.send_signal(signal.SIGKILL)
    assert "redis-server" in names or "valkey-server" in names
    assert sum(name.startswith("python") for name in names) >= 6
    eventually(lambda: all(map(has_ended, children)), 60)

    for kind in KINDS:
        assert len(list((tmp_path / kind.__name__).glob(".draft-*"))) == 1
        trainer, data = trainer_and_data(spark, kind, tmp_path, resume=True)
        trained = trainer.train(**data)
        assert trainer.history.events.set_index("kind")["detail"]["resume"].endswith("after 2 epochs.")
        assert ("lost_job" in events(trainer)) == (kind is AllReduce)
        assert trained.history.epoch == [2, 3]
        assert len(list((tmp_path / kind.__name__).iterdir())) == 2
        if kind is DOWNPOUR:
            assert_counted(trainer, trained, 4)
        else:
            whole = sensitive(kind, tmp_path, num_epoch=4)
            assert_identical(trainer, trained, whole, whole.train(**data))


if __name__ == "__main__":
    doomed_driver(Path(sys.argv[1]))
