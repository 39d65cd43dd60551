"""`staleness_control` through faults, checkpoints and resumes."""

import random
import re
from dataclasses import replace

import keras
import numpy as np
import pytest

from distkeras import ClusterOptions, SimulatedCluster
from distkeras.driver.coordinators.asynchronous import AsynchronousCoordinator
from distkeras.driver.coordinators.control import Control
from distkeras.protocol.commands import GoBack, Regroup
from distkeras.protocol.snapshots import OptimizerState
from distkeras.simulation.faults import DRIVER, Fault, FaultyCluster, Harm
from distkeras.transport.queues import Inbox
from tests.faults import events
from tests.support import slow_except
from tests.trainers.test_control import DATA, EPOCHS, WORKERS, assert_saved, bold, linear


@pytest.mark.parametrize("seed", slow_except(list(range(60)), 0, 2))
def test_through_faults(seed, tmp_path):
    chance = random.Random(seed)
    harms = [Harm.KILL, Harm.KILL, Harm.FREEZE, Harm.CUT, Harm.LOSE_REPLY, Harm.WIPE_CENTRE, Harm.OLD_DUMP]
    faults = [Fault(chance.choice(harms), chance.randrange(WORKERS), None, chance.randrange(150), 3) for _ in range(3)]
    faults += [Fault(Harm.KILL_JOB, DRIVER, passes=chance.randrange(300))] * (seed % 4 == 0)
    limits = ClusterOptions(timeout=2, snapshot_seconds=chance.choice([None, 0, 0.1]))
    options = {"overlap": chance.random() < 0.3, "checkpoint_dir": chance.choice([None, tmp_path])}
    trainer = bold(linear(table=seed % 3 == 2), cluster=limits, max_failures=20, num_epoch=10, **options)
    cluster = FaultyCluster(faults=faults, speeds=chance.choice([[1], [1, 1, 0.3]]))
    assert_saved(trainer, trainer.simulate(DATA, validation=DATA, cluster=cluster))
    assert cluster.fired


class Crash(Exception):
    pass


def crashing_at(last):
    def crash(epoch, logs):
        if epoch == last:
            raise Crash

    return keras.callbacks.LambdaCallback(on_epoch_begin=crash)


@pytest.mark.parametrize("table", slow_except([False, True], False))
def test_a_checkpoint_of_a_collapse_that_had_yet_to_show_goes_back_behind_itself(table, tmp_path):
    """An epoch is two rounds, and the rate jumps in the fifth."""
    rates = keras.optimizers.schedules.PiecewiseConstantDecay([16], [0.02, 0.2])
    model = linear(keras.optimizers.SGD(rates), table=table)
    trainer = bold(model, batch_size=16, num_epoch=20, checkpoint_dir=tmp_path, resume=True, callbacks=[crashing_at(5)])
    with pytest.raises(Crash):  # a table's states are kept only by the clock
        trainer.simulate(DATA, cluster=SimulatedCluster(step_seconds=10 if table else 0.01))
    resumed = replace(trainer, callbacks=[crashing_at(None)])
    assert_saved(resumed, resumed.simulate(DATA))
    assert events(resumed)[:2] == ["resume", "intervention"]
    resumed_at = 5 * 2 * WORKERS
    assert 0 < int(re.search(r"back to commit (\d+)", resumed.history.events["detail"].str.cat())[1]) < resumed_at


@pytest.mark.slow
def test_a_resumed_run_keeps_its_gain(tmp_path):
    trainer = bold(num_epoch=3, checkpoint_dir=tmp_path, resume=True)
    trainer.simulate(DATA)
    resumed = replace(trainer, num_epoch=EPOCHS)
    assert_saved(resumed, resumed.simulate(DATA))
    assert resumed.history.num_interventions == trainer.history.num_interventions


def crashed(trainer, **options):
    with pytest.raises(Crash):
        trainer.simulate(DATA, validation=DATA, **options)
    return replace(trainer, callbacks=[crashing_at(None)])


def test_a_healthy_run_that_is_resumed_is_left_alone(tmp_path):
    options = {"batch_size": 32, "num_epoch": 20, "communication_window": 1, "checkpoint_dir": tmp_path, "resume": True}
    trainer = bold(linear(keras.optimizers.SGD(0.005), counts=False), callbacks=[crashing_at(4)], **options)
    resumed = crashed(trainer, cluster=SimulatedCluster(speeds=[1, 1, 0.3]))
    resumed.simulate(DATA)
    assert events(resumed) == ["resume"]


@pytest.mark.slow
def test_a_healthy_run_that_loses_its_centre_is_left_alone(monkeypatch):
    monkeypatch.setattr(Control, "keep_state", lambda self: False)  # as with a large model, whose states are costly
    trainer = bold(linear(keras.optimizers.SGD(0.01), counts=False), num_epoch=3)
    trainer.simulate(DATA, cluster=FaultyCluster(faults=[Fault(Harm.WIPE_CENTRE, 0, None, 37, 3)]))
    assert "lost_centre" in events(trainer) and not trainer.history.num_interventions


@pytest.mark.slow
def test_a_resumed_run_does_not_go_back_to_a_state_that_is_later_than_its_checkpoint(tmp_path):
    rates = keras.optimizers.schedules.PiecewiseConstantDecay([64], [0.006, 0.1])
    options = {"batch_size": 8, "num_epoch": 30, "communication_window": 1, "checkpoint_dir": tmp_path, "resume": True}
    model = linear(keras.optimizers.SGD(rates, momentum=0.5))
    trainer = bold(model, callbacks=[crashing_at(7)], overlap=True, **options)
    resumed = crashed(trainer, cluster=SimulatedCluster(speeds=[1, 0.15]))
    assert_saved(resumed, resumed.simulate(DATA, validation=DATA, cluster=SimulatedCluster(speeds=[0.15, 1])))
    assert "lost_centre" not in events(resumed)


@pytest.mark.slow
def test_a_resumed_run_whose_embedding_has_become_a_table_can_go_back(monkeypatch, tmp_path):
    monkeypatch.setattr(Control, "keep_state", lambda self: False)
    rows = keras.Input((5,))
    found = keras.layers.Dense(1, kernel_initializer="zeros")(rows[:, :-1])
    found += keras.layers.Embedding(3, 1, "zeros")(keras.ops.cast(rows[:, -1], "int32") % 3)
    model = keras.Model(rows, found)
    model.compile(keras.optimizers.SGD(0.02), "mse")
    trainer = bold(model, batch_size=16, num_epoch=4, checkpoint_dir=tmp_path, resume=True)
    trainer.simulate(DATA)
    model.optimizer.learning_rate = 0.3
    resumed = replace(trainer, num_epoch=12, sparse_updates=True)
    resumed.simulate(DATA)
    assert resumed.history.num_interventions and "lost_centre" not in events(resumed)


@pytest.mark.slow
def test_states_that_are_gathered_while_the_run_goes_back_are_not_those_of_the_collapse(monkeypatch, tmp_path):
    """They go into the next checkpoint, and to workers that replace lost ones."""
    largest = []

    def gather(self, usual=AsynchronousCoordinator._gather_states):
        before = self._supervisor.rebuilds
        usual(self)
        if self._supervisor.rebuilds != before:
            largest.append(max(np.abs(v).max() for own in self._own for k, v in own.optimizer.items() if "/" in k))

    monkeypatch.setattr(AsynchronousCoordinator, "_gather_states", gather)
    rates = keras.optimizers.schedules.PiecewiseConstantDecay([24], [0.006, 0.1])
    model = linear(keras.optimizers.SGD(rates, momentum=0.5))
    options = {"communication_window": 2, "checkpoint_dir": tmp_path, "cluster": ClusterOptions(snapshot_seconds=None)}
    trainer = bold(model, batch_size=16, num_epoch=30, overlap=True, validation_every=200, **options)
    trainer.simulate(DATA, validation=DATA)
    assert largest, "no gathering met an intervention"
    assert largest[0] < 0.2


def test_a_second_regroup_does_not_cancel_going_back():
    """One follows whenever making the centre again fails once, or a worker reports a cut."""
    inbox, command = Inbox(), GoBack(OptimizerState({}, 0))
    for each in (Regroup(1), command, Regroup(2)):
        inbox.add(each)
    assert inbox.pop() is command
