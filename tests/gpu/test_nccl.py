"""NCCL itself, on real cards. `tests/trainers/test_devices.py` has all that can be tested without."""

from contextlib import closing

import numpy as np
import psutil
import pytest
from keras import ops

from distkeras import backends
from distkeras.backends.common.engine import Touched
from distkeras.backends.common.split.device import device_of
from distkeras.backends.protocols import Team
from distkeras.trainers import AllReduce
from distkeras.transport.collectives import SocketExchange
from distkeras.transport.devices import DeviceExchange
from tests.faults import assert_identical, sensitive, sensitive_data, striking
from tests.support import loopback

SIDE = 2048


def listening():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


def test_a_transfer_waits_for_the_backend_and_the_backend_for_it_in_every_generation():
    """The gradient is late, so a transfer that did not wait for its stream would send what was in memory before."""

    def exchanged(gradient):
        return [devices.all_gather(devices.reduce_scatter(gradient)(), SIDE**2)()]

    def step(number):
        late = ops.ones((SIDE, SIDE))
        for _ in range(10):
            late = ops.matmul(late * number, ops.eye(SIDE)) / number
        [whole] = engine.on_device(exchanged, [ops.reshape(late * number, [-1])], [((SIDE**2,), "float32")])
        return [whole + 1]

    engine, before = backends.load().engine, listening()
    device, obstacle = device_of(engine, Team(1))
    compiled = engine.pausing(step, [((), "float32")], Touched([], []), eager=False)
    with (
        closing(SocketExchange(0, 1, loopback(60), lambda: None)) as exchange,
        closing(DeviceExchange(exchange, loopback(60), lambda: None)) as devices,
    ):
        for generation in range(2):
            exchange.connect([exchange.endpoint], generation)
            assert (devices.connect(device, obstacle), devices.library) == ("", "nccl")
            assert {address.ip for address in listening() - before} <= {"127.0.0.1", "::1"}
            for number in 2, 4, 8:
                assert (compiled(np.array(number, "float32"))[0] == number + 1).all()


@pytest.mark.two_gpus
def test_two_cards_use_nccl_and_give_the_same_bits_after_a_worker_is_killed(spark, tmp_path):
    calm, trainer = (sensitive(AllReduce, tmp_path, max_failures=1) for _ in range(2))
    expected = calm.train(**sensitive_data(spark))
    with striking(tmp_path, "step", psutil.Process.kill, passes=12):
        trained = trainer.train(**sensitive_data(spark))
    for each in calm, trainer:
        assert (each.history.settings["collectives"], each.history.settings["on_host_because"]) == ("nccl", "")
    assert_identical(trainer, trained, calm, expected)
