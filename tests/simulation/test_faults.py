"""Faults in virtual time, through the real coordinators and workers. `faulty.check` says what must hold."""

from collections import Counter
from contextlib import closing

import pytest

from distkeras import DistKerasError, Trainer
from distkeras.centre.memory import MemoryCentre
from distkeras.centre.redis import scripts
from distkeras.simulation.faults import DRIVER, Fault, FaultyCluster, Harm
from distkeras.simulation.state import Moment
from tests.faults import events
from tests.simulation.faulty import SYNCHRONOUS, Case, RealRedis, check, random_case, simulate, undisturbed
from tests.support import distance, slow_except
from tests.zoo.test_zoo import made

ONE_WORKER = {  # the fault, and `snapshot_seconds`
    "killed at start-up": (Fault(Harm.KILL, 0, Moment.START), None),
    "killed mid-step": (Fault(Harm.KILL, 0, Moment.STEP, 3), None),
    "killed mid-step, just after a snapshot": (Fault(Harm.KILL, 0, Moment.STEP, 3), 0),
    "killed during validation": (Fault(Harm.KILL, 0, Moment.VALIDATION, 2), None),
    "killed before it can report": (Fault(Harm.KILL, 0, Moment.REPORT, 6), None),
    "frozen": (Fault(Harm.FREEZE, 0, Moment.STEP, 3), None),
    "frozen, and back when it has been replaced": (Fault(Harm.FREEZE, 0, Moment.STEP, 3, seconds=3.2), None),
    "hanging past the deadline": (Fault(Harm.HANG, 0, Moment.STEP, 3), None),
}
AT_THE_CENTRE = {  # worker 1 commits to shards 1, 2, 3 and 0, in that order
    "killed mid-commit": (Fault(Harm.KILL, 1, Moment.COMMIT, 21), ["lost_worker", "recovery"]),
    "killed before the first shard": (Fault(Harm.KILL, 1, Moment.COMMIT, 23), ["lost_worker", "recovery"]),
    "killed after the first shard": (Fault(Harm.KILL, 1, Moment.COMMITTED, 23), ["lost_worker", "recovery"]),
    "killed during the last validation": (Fault(Harm.KILL, 1, Moment.VALIDATION, 6), ["lost_worker", "recovery"]),
    "frozen with the lease": (Fault(Harm.FREEZE, 1, Moment.COMMIT, 23, seconds=1), []),
    "a zombie with the lease": (Fault(Harm.FREEZE, 1, Moment.COMMIT, 23, seconds=2.5), ["lost_worker", "recovery"]),
    "a lost reply": (Fault(Harm.LOSE_REPLY, 1, passes=23), []),
    "cut off after a write": (Fault(Harm.CUT, 1, Moment.COMMITTED, 23), ["lost_connection", "recovery"]),
    "emptied": (Fault(Harm.WIPE_CENTRE, DRIVER, Moment.LISTEN, 20), ["lost_connection", "lost_centre", "recovery"]),
    "back from an old dump": (Fault(Harm.OLD_DUMP, 1, Moment.STEP, 8), ["lost_connection", "lost_centre", "recovery"]),
    "a slow driver": (Fault(Harm.FREEZE, DRIVER, Moment.LISTEN, 20, seconds=30), []),
}


@pytest.fixture
def real_redis(redis_url, server):
    with closing(RealRedis(redis_url, server)) as host:
        yield host


@pytest.mark.parametrize("name", ONE_WORKER)
@pytest.mark.parametrize("family", slow_except([*SYNCHRONOUS, "DOWNPOUR"], "DiLoCo", "DOWNPOUR"))
def test_a_worker_is_lost(family, name):
    fault, snapshot_seconds = ONE_WORKER[name]
    trainer, fired = check(Case(family, [fault], {"max_failures": 1}, snapshot_seconds))
    assert fired == [fault]
    assert events(trainer) == ["lost_worker", "recovery"]
    found, wanted = (each.history.workers[["rows", "steps"]] for each in (trainer, undisturbed(family)[0]))
    assert found.equals(wanted) if family in SYNCHRONOUS else found.sum().equals(wanted.sum())


@pytest.mark.parametrize("name", AT_THE_CENTRE)
@pytest.mark.parametrize("centre", ["in memory", "in Redis"])
def test_a_fault_at_the_centre(request, centre, name):
    fault, expected = AT_THE_CENTRE[name]
    cluster = {"host": request.getfixturevalue("real_redis")} if centre == "in Redis" else {}
    trainer, fired = check(Case("DOWNPOUR", [fault], {"max_failures": 1}, cluster=cluster))
    assert fired == [fault]
    assert events(trainer) == expected


@pytest.mark.parametrize("family", ["AllReduce", "DOWNPOUR"])
def test_a_worker_that_keeps_dying_ends_the_run(family):
    deaths = [Fault(Harm.KILL, 1, Moment.STEP, passes) for passes in range(99)]
    with pytest.raises(DistKerasError, match="gave up at failure 3, as `max_failures` is 2"):
        simulate(Case(family, deaths, {"max_failures": 2}))


def random_runs(seeds, folder, family=None, tables=False, **cluster):
    fired, kinds = Counter(), Counter()
    for seed in seeds:
        case = random_case(seed, folder, family)
        case.cluster |= cluster
        case.options |= {"sparse_updates": True} if tables else {}
        try:
            trainer, struck = check(case)
        except Exception as error:
            error.add_note(f"Seed {seed}: {case}")
            raise
        fired.update(fault.harm for fault in struck)
        kinds.update(events(trainer))
    return fired, kinds


def test_a_sample_of_random_faults(tmp_path):
    fired, kinds = random_runs(range(20), tmp_path)
    assert fired.keys() == set(Harm)
    assert kinds.keys() >= {"lost_worker", "lost_job", "lost_connection", "lost_centre", "recovery", "resize"}


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 1000, 100))
def test_a_thousand_runs_with_random_faults(tmp_path, first):
    fired, _ = random_runs(range(first, first + 100), tmp_path)
    assert fired.keys() == set(Harm)
    assert fired.total() > 150


@pytest.mark.parametrize(
    ("family", "runs"),
    slow_except(
        [*((family, 40) for family in ("AllReduce", "AveragingTrainer", "DOWNPOUR", "Forecast")), ("DOWNPOUR", 5)],
        ("DOWNPOUR", 5),
    ),
)
def test_random_faults_with_tables(tmp_path, family, runs):
    assert random_runs(range(runs), tmp_path, family, tables=True)[0].total() > runs


@pytest.mark.parametrize("runs", [3, pytest.param(30, marks=pytest.mark.slow)])
def test_random_faults_with_tables_in_redis(tmp_path, real_redis, runs):
    assert random_runs(range(runs), tmp_path, "DOWNPOUR", tables=True, host=real_redis)[0].total() > runs


@pytest.mark.parametrize("runs", [4, pytest.param(60, marks=pytest.mark.slow)])
def test_random_faults_with_the_centre_in_redis(tmp_path, real_redis, runs):
    assert random_runs(range(runs), tmp_path, "DOWNPOUR", host=real_redis)[0].total() > runs


def test_they_fail_without_fencing(tmp_path, monkeypatch):
    monkeypatch.setattr(MemoryCentre, "check_token", lambda *arguments: None)
    with pytest.raises((AssertionError, DistKerasError, TimeoutError)):
        random_runs(range(40), tmp_path, "DOWNPOUR")


def test_and_if_a_lease_that_ran_out_still_writes(monkeypatch):
    monkeypatch.setattr(MemoryCentre, "is_unchanged", lambda *arguments: True)
    with pytest.raises((AssertionError, DistKerasError, TimeoutError)):
        check(Case("DOWNPOUR", [AT_THE_CENTRE["frozen with the lease"][0]]))


@pytest.mark.parametrize(
    ("refusal", "name"),
    [(scripts.FENCED, "frozen with the lease"), (scripts.REPLACED, "a zombie between shards")],
)
def test_and_without_the_fencing_in_redis(monkeypatch, real_redis, refusal, name):
    zombie = Fault(Harm.FREEZE, 1, Moment.COMMITTED, 22, seconds=2.5)
    case = Case("DOWNPOUR", [AT_THE_CENTRE[name][0] if name in AT_THE_CENTRE else zombie], cluster={"host": real_redis})
    check(case)
    for script in ("ACQUIRE", "STORE", "TICK"):
        monkeypatch.setattr(scripts, script, getattr(scripts, script).replace(f"return {{{refusal}}}", ""))
    with pytest.raises((AssertionError, DistKerasError, TimeoutError)):
        check(case)


def test_an_old_dump_is_noticed_although_other_workers_have_made_up_the_count_of_commits(tmp_path):
    """Worker 0 is frozen while the others go on from the dump, whose last commits are their own."""
    dump, freeze = Fault(Harm.OLD_DUMP, 0, Moment.COMMITTED, 7), Fault(Harm.FREEZE, 0, Moment.STEP, 2, seconds=1.9)
    cluster = {"start_times": [0, 0.5, 0.5], "step_seconds": 0.11, "jitter": 0}
    trainer, fired = check(Case("DOWNPOUR", [dump, freeze], {"checkpoint_dir": tmp_path}, cluster=cluster))
    assert fired == [dump, freeze]
    assert "lost_centre" in events(trainer)


def test_an_old_dump_that_comes_back_while_the_workers_are_stopped_is_noticed_as_they_start(tmp_path):
    """It has as many commits as the centre had, but other ones."""
    assert random_runs([737], tmp_path)[1]["lost_centre"] == 3


def test_what_was_meant_for_a_lost_worker_does_not_reach_its_successor(tmp_path):
    """The job is lost behind the last answer to one question, and the driver asks the next before it knows."""
    assert random_runs([543], tmp_path)[0][Harm.KILL_JOB] == 2


@pytest.mark.parametrize("shards_written", [1, 2, 3])
def test_an_overlapped_warm_up_does_not_count_a_half_written_window_twice(shards_written):
    kill = Fault(Harm.KILL, 0, Moment.COMMITTED, shards_written - 1)
    assert check(Case("DOWNPOUR", [kill], {"warmup_steps": 3, "overlap": True}))[1] == [kill]


@pytest.mark.slow
def test_a_gan_loses_a_worker_between_its_two_optimizers():
    def run(*faults):
        case, cluster = made("gan"), FaultyCluster(faults=list(faults))
        trained = Trainer(case.model, num_workers=3, batch_size=3, seed=0).simulate((case.x, None), cluster=cluster)
        assert cluster.fired == list(faults)
        return trained

    assert distance(run(Fault(Harm.KILL, 1, Moment.EXCHANGE, 11)), run()) == 0
