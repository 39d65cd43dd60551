"""AllReduce as it runs between GPUs, in real processes, with host memory in place of the cards.

On PyTorch, gloo takes the place of NCCL. So it does on all three backends, whose environment then needs PyTorch, in
`make test-newest COMMUNICATOR=gloo TESTS=tests/trainers/test_devices.py`.
"""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import keras
import numpy as np
import psutil
import pytest

from distkeras import backends
from distkeras.backends.common.split.device import BackendDevice
from distkeras.trainers import AllReduce
from distkeras.transport import devices
from distkeras.transport.collectives import Exchange
from distkeras.workers.allreduce import AllReduceScheme
from tests.faults import assert_identical, events, sensitive, sensitive_data, striking
from tests.support import BACKEND, blobs, classifier, frame
from tests.transport.communicators import Files, Gloo

pytestmark = [pytest.mark.contract, pytest.mark.beyond_core, pytest.mark.without_gpu]
COMMUNICATOR = Gloo if os.environ.get("COMMUNICATOR") == "gloo" or BACKEND == "torch" else Files


@dataclass(frozen=True)
class Pretending(AllReduceScheme):
    """Its workers take the CPU for a GPU. Each writes down how many bytes its steps have moved to or from the host."""

    kind: type = Files
    folder: Path = Path()
    card: str | None = None

    def worker(self, context):
        engine, moved = type(backends.load().engine), []
        on_host, on_device = engine.on_host, engine.on_device

        def counting(function):
            def call(*arguments):
                results = function(*arguments)
                arrays = [each for each in keras.tree.flatten([arguments, results]) if isinstance(each, np.ndarray)]
                moved.append(sum(array.nbytes for array in arrays))
                return results

            return call

        def run():
            with stack:
                own_run()

        def train(*arguments):
            moved.clear()
            own_train(*arguments)
            with (self.folder / f"bytes-{context.rank}").open("a") as file:
                print(sum(moved), file=file)

        with ExitStack() as building:
            for owner, name, value in [
                (engine, "gpu", property(lambda _: 0)),
                (devices, "has_nccl", lambda: True),
                (devices, "open_communicator", lambda _: self.kind(self.folder, self.card)),
                (engine, "on_host", lambda own, function, *rest: on_host(own, counting(function), *rest)),
                (engine, "on_device", lambda own, function, *rest: on_device(own, counting(function), *rest)),
                (BackendDevice, "to_host", counting(BackendDevice.to_host)),
                (Exchange, "all_to_all", counting(Exchange.all_to_all)),
            ]:
                building.enter_context(patch.object(owner, name, value))
            worker = super().worker(context)
            stack = building.pop_all()  # Spark reuses the process
        own_run, own_train, worker.run, worker.train = worker.run, worker.train, run, train
        return worker


def on_devices(trainer, folder, card=None):
    trainer._scheme = lambda workers: Pretending(trainer.compression, kind=COMMUNICATOR, folder=folder, card=card)
    return trainer


def bytes_a_step(trainer, folder):
    return sum(map(int, (folder / "bytes-0").read_text().split())) / trainer.history.workers["steps"][0]


class OwnStep(keras.Sequential):
    """A step of the user's own may write the weights, so each worker takes its slice from them anew."""

    def train_step(self, *arguments):
        return super().train_step(*arguments)


class WithUnused(keras.layers.Layer):
    def build(self, shape):
        self.unused = self.add_weight((5,), "ones")

    def call(self, x):
        return x


def trainer_of(width, kind="sliced", workers=2, **options):
    """From a width of 800 on, the model has several buckets. In an epoch's last step one worker has no rows."""
    optimizer = keras.optimizers.Adam(0.01, global_clipnorm=1.0 if kind == "whole" else None)
    model = classifier(optimizer, lambda: [keras.layers.Dense(width, "tanh") for _ in range(2)])
    if kind == "unused weight":
        model = keras.Sequential([keras.Input((4,)), *model.layers, WithUnused()])
    if kind == "own step":
        model = OwnStep([keras.Input((4,)), *model.layers])
    model.compile(optimizer, "sparse_categorical_crossentropy", run_eagerly=kind == "eager")
    return AllReduce(model, num_workers=workers, batch_size=4, num_epoch=2, seed=3, verbose=0, **options)


@pytest.mark.parametrize(
    ("kind", "workers"),
    [
        ("sliced", 2),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("whole", 3), ("own step", 3), ("eager", 2)]),
        pytest.param("unused weight", 2, marks=[pytest.mark.slow, pytest.mark.backend("torch")]),
    ],
)
def test_the_bits_are_those_of_the_way_through_the_host_and_no_weight_goes_there(spark, tmp_path, kind, workers):
    data = frame(spark, *blobs(20 * workers + 1))
    calm, trainer = trainer_of(800, kind, workers), on_devices(trainer_of(800, kind, workers), tmp_path)
    assert_identical(trainer, trainer.train(data), calm, calm.train(data))
    assert [each.history.settings["collectives"] for each in (calm, trainer)] == ["host", COMMUNICATOR.name]
    assert "no GPU" in calm.history.settings["on_host_because"]
    assert bytes_a_step(trainer, tmp_path) < 2000  # of 2.6 MB of weights
    assert trainer.history.workers["bytes_out"][0] == pytest.approx(calm.history.workers["bytes_out"][0], rel=1e-3)


@pytest.mark.slow
def test_the_bytes_that_cross_to_the_host_do_not_grow_with_the_model(spark, tmp_path):
    found = []
    for width in 8, 1600:
        (folder := tmp_path / str(width)).mkdir()
        (trainer := on_devices(trainer_of(width), folder)).train(frame(spark, *blobs(40)))
        found.append(bytes_a_step(trainer, folder))
    assert found[0] == found[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "options", "because"), [("one", {}, "share a GPU"), (None, {"compression": "bfloat16"}, "compressed")]
)
def test_workers_that_cannot_form_a_group_go_through_the_host(spark, tmp_path, card, options, because):
    data = frame(spark, *blobs(41))
    calm, trainer = trainer_of(800, **options), on_devices(trainer_of(800, **options), tmp_path, card)
    assert_identical(trainer, trainer.train(data), calm, calm.train(data))
    assert trainer.history.settings["collectives"] == "host"
    assert because in trainer.history.settings["on_host_because"]
    assert bytes_a_step(trainer, tmp_path) > 2 * 2.5e6


@pytest.mark.slow
def test_after_a_peer_is_killed_the_next_generation_forms_a_new_group(spark, undisturbed, tmp_path):
    trainer = on_devices(sensitive(AllReduce, tmp_path, max_failures=1), tmp_path)
    with striking(tmp_path, "step", psutil.Process.kill, passes=12):
        trained = trainer.train(**sensitive_data(spark))
    assert_identical(trainer, trained, *undisturbed(AllReduce))
    assert [kind for kind in events(trainer) if kind != "lost_connection"] == ["lost_worker", "recovery"]
    assert (trainer.history.settings["collectives"], len(list(tmp_path.glob("group-*")))) == (COMMUNICATOR.name, 2)
