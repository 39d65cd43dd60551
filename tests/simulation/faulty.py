"""Simulated runs with faults, and what must hold of every one of them."""

import random
import warnings
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cache
from unittest.mock import patch

from distkeras import ClusterOptions, trainers
from distkeras.centre.redis.address import RedisAddress, Server
from distkeras.centre.redis.centre import RedisCentre, hosted
from distkeras.checkpoints.folder import Folder
from distkeras.data.partitioning import RowAssignment
from distkeras.protocol.snapshots import AsynchronousSnapshot
from distkeras.simulation import launcher
from distkeras.simulation.faults import DRIVER, Fault, FaultyCluster, Harm
from distkeras.simulation.state import Moment
from tests import faults
from tests.support import blobs, places_of

TIMEOUT, STALL_TIMEOUT = 2, 4
SYNCHRONOUS = {"AllReduce": 3, "AveragingTrainer": 3, "DiLoCo": 2, "SingleTrainer": 1}  # with so many workers
WITH_STATE = {"ADAG": 3, "EAMSGD": 2, "Forecast": 3}
FAMILIES = {**SYNCHRONOUS, **WITH_STATE, "DOWNPOUR": 3}  # whose weights count the uses of each row
OF_THE_CENTRE = (Harm.WIPE_CENTRE, Harm.OLD_DUMP)
VARIED = {"speeds": [1, 1, 0.3], "start_times": [0, 0, 0, 2]}
RESIZING = {Harm.SHRINK: 30, Harm.GROW: 90}  # within so many passes of the driver
WINDOWED = {"overlap": [False, True], "compression": [None, "int8"]}
ASYNCHRONOUS = {"overlap": [False, True], "share_rows": [True, True, True, False]}
ALGORITHMS = {
    "AllReduce": {"compression": [None, "bfloat16"]},
    "AveragingTrainer": WINDOWED,
    "DiLoCo": WINDOWED,
    "SingleTrainer": {},
}
_compiled = {}


class RealRedis:
    """`MemoryHost` on a real server. A lease runs out at once, as virtual time does not pass while one is awaited."""

    def __init__(self, url, client):
        self._address, self._client = RedisAddress([Server(url)], "test", 3, timeout=30, lease=0.001), client
        self._keys, self.connections = ExitStack(), ExitStack()

    def create_centre(self, state):
        self._keys.close()
        return self._keys.enter_context(hosted(self._address, state))

    def connect(self, shards):
        return self.connections.enter_context(closing(RedisCentre(self._address, shards, "A worker")))

    def wipe(self):
        self._client.flushall()

    def dump(self):
        dumped = {key: self._client.dump(key) for key in self._client.scan_iter()}

        def restore():
            self.wipe()
            for key, value in dumped.items():
                self._client.restore(key, 600_000, value)

        return restore

    def close(self):
        self._keys.close()
        self.connections.close()


@dataclass
class Case:
    family: str
    faults: list
    options: dict = field(default_factory=dict)  # of the trainer
    snapshot_seconds: float | None = None
    cluster: dict = field(default_factory=dict)


@cache
def template(family, tables):
    kind, options = getattr(trainers, family), {"num_workers": FAMILIES[family], "seed": 5, "validation_every": 30}
    options["sparse_updates"] = tables
    if family == "DOWNPOUR":
        return faults.counting(kind, "", **options), dict.fromkeys(["data", "validation"], faults.counting_arrays())
    return faults.sensitive(kind, "", **options), {"data": blobs(51), "validation": blobs(16, seed=1)}


def simulate(case):
    """A family's replica is compiled once, which is most of the time of a small run."""

    def compiled(plan, archive):
        return _compiled.get(key) or _compiled.setdefault(key, compile_anew(plan, archive))

    def write(folder, checkpoint):
        assert_agrees(checkpoint)
        return write_checkpoint(folder, checkpoint)

    key = case.family, case.options.get("sparse_updates", False)
    first, data = template(*key)
    limits = {"timeout": TIMEOUT, "stall_timeout": STALL_TIMEOUT, "snapshot_seconds": case.snapshot_seconds}
    options = ClusterOptions(
        shard_bytes=(128 if key[1] else 4 * faults.ROWS) if case.family == "DOWNPOUR" else 512, **limits
    )
    trainer = replace(first, **{"cluster": options, "max_failures": 20, **case.options})
    cluster = FaultyCluster(faults=case.faults, **{"step_seconds": 0.1, **case.cluster})
    compile_anew, write_checkpoint = launcher.compiled, Folder.write
    with patch.object(launcher, "compiled", compiled), patch.object(Folder, "write", write), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The run is waiting for")
        return trainer, trainer.simulate(**data, cluster=cluster), cluster


@cache
def undisturbed(family, **options):
    return simulate(Case(family, [], options))[:2]


def check(case):
    """Returns the trainer, and the faults that fired."""
    trainer, trained, cluster = simulate(case)
    assert trained.history.epoch == list(range(faults.EPOCHS)), "callbacks see each epoch once"
    if case.family in SYNCHRONOUS:
        algorithm = {
            name: value for name, value in case.options.items() if name in ("overlap", "compression", "sparse_updates")
        }
        faults.assert_identical(trainer, trained, *undisturbed(case.family, **algorithm))
    else:
        rows = faults.ROWS if case.family == "DOWNPOUR" else 51
        assert_windows_once(trainer, trained, rows, case.family == "DOWNPOUR")
        excuses = sum(fault.harm in OF_THE_CENTRE or fault.who is DRIVER for fault in cluster.fired)
        assert faults.events(trainer).count("lost_centre") <= excuses, "no other fault may spoil the centre"
    return trainer, cluster.fired


def assert_windows_once(trainer, trained, rows, counts):
    history = trainer.history
    assert history.epochs[["epoch", "rows"]].values.tolist() == [[epoch + 1, rows] for epoch in range(faults.EPOCHS)]
    assert not history.epochs.isna().any(axis=None)
    commits, workers = history.commits, history.workers.set_index("worker")
    assert commits.groupby("owner")["rows"].sum().tolist() == shares(trainer, rows)
    assert not commits.duplicated(["owner", "owners_window"]).any()
    for rank, own in workers.iterrows():
        assert own["rows"] == commits["rows"][commits["worker"] == rank].sum()
        assert own["rows"] == shares(trainer, rows)[rank] + own["rows_taken"] - own["rows_given"]
    if counts:
        assert {float(value) for weights in trained.get_weights() for value in weights.ravel()} == {faults.EPOCHS}


def shares(trainer, rows):
    assignment = RowAssignment(rows, 0, trainer.num_workers, 1, True, trainer.seed, trainer.seed)
    return [faults.EPOCHS * len(places_of(assignment, rank)) for rank in range(trainer.num_workers)]


def assert_agrees(checkpoint):
    """Its weights, its position and its history are of one moment."""
    position, snapshot, history = checkpoint.position, checkpoint.snapshot, checkpoint.history
    assert len(history.rest.tables["epochs"]) == position.epoch
    if isinstance(snapshot, AsynchronousSnapshot):
        assert snapshot.centre.commits == snapshot.stream.number == history.totals.count
        assert snapshot.centre.stored[0].rows == snapshot.stream.rows == history.rest.commits["rows"].sum()
        assert 0 <= snapshot.stream.rows - position.rows < (snapshot.stream.last.rows if snapshot.stream.last else 1)
        assert (snapshot.centre.weights("trainable") == checkpoint.model.trainable).all()


def random_case(seed, folder, family=None):
    chance = random.Random(seed)
    family = family or [*FAMILIES, "DOWNPOUR", "DOWNPOUR"][seed % (len(FAMILIES) + 2)]
    options = chance.choice([{}, {}, {"checkpoint_dir": folder / str(seed)}])
    harms = [Harm.KILL, Harm.KILL, Harm.KILL_JOB, Harm.FREEZE, Harm.FREEZE, Harm.HANG]
    if family != "SingleTrainer":
        harms.append(Harm.CUT)
    if family not in SYNCHRONOUS:
        harms += [Harm.FREEZE, Harm.LOSE_REPLY, *OF_THE_CENTRE]
        options |= chance.choice([{}, {"max_staleness": 1}]) | chance.choice([{}, {}, {"warmup_steps": 3}])

    def fault():
        harm = chance.choice(harms)
        may_be_the_drivers = harm in (Harm.FREEZE, Harm.KILL_JOB, *OF_THE_CENTRE) and chance.random() < 0.3
        who = DRIVER if may_be_the_drivers else chance.randrange(FAMILIES[family])
        at_commit = harm is Harm.FREEZE and who is not DRIVER and family not in SYNCHRONOUS and chance.random() < 0.5
        passes = chance.randrange(chance.choice([4, 20, 20, 40] if at_commit else [4, 20, 50, 120]))
        return Fault(harm, who, Moment.COMMIT if at_commit else None, passes, chance.uniform(0.1, STALL_TIMEOUT + 2))

    cluster = {name: [chance.choice(values) for _ in range(3)] for name, values in VARIED.items()}
    chosen = [fault() for _ in range(chance.randint(1, 5))]
    snapshot_seconds = chance.choice([None, 0, 0.5])
    if chance.random() < 0.25:
        chosen += [Fault(harm, DRIVER, passes=chance.randrange(at)) for harm, at in RESIZING.items()]
    options |= {name: chance.choice(values) for name, values in ALGORITHMS.get(family, ASYNCHRONOUS).items()}
    return Case(family, chosen, options, snapshot_seconds, cluster)
