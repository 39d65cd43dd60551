"""What the benchmarks' figures rest on: the clock of a step, and peers that are started again."""

import math
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from benchmarks.peers import MOST_RESTARTS, Peer
from benchmarks.ratios import Table, flat
from benchmarks.session import step_seconds

# Like DDP's, it has a child that holds its pipes. Each request uses up one of the faults that a file lists.
FLAKY = """
import json, os, pathlib, subprocess, sys, time
child = subprocess.Popen(["sleep", "60"])
for line in sys.stdin:
    folder = pathlib.Path(json.loads(line)["folder"])
    (folder / f"{child.pid}.pid").touch()
    fault, _, rest = (folder / "faults").read_text().partition(" ")
    (folder / "faults").write_text(rest)
    if fault == "crash":
        os._exit(1)
    if fault == "hang":
        time.sleep(60)
    print("noise")
    print("answer", json.dumps({"pid": os.getpid(), "has data": os.path.exists("data.npz")}), flush=True)
"""


def flaky(folder, faults):
    peer = Peer("flaky", patience=3 if "hang" in faults else 60, needed=False)
    peer.python, peer.script = Path(sys.executable), folder / "flaky.py"
    peer.script.write_text(FLAKY)
    (folder / "faults").write_text(faults)
    return peer


def assert_children_end(folder):
    pids = {int(path.stem) for path in folder.glob("*.pid")}
    alive = psutil.wait_procs([each for each in psutil.process_iter() if each.pid in pids], timeout=0.3)[1]
    assert pids
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


def test_a_peer_that_crashes_or_hangs_is_started_again_and_the_table_says_so(tmp_path, capsys):
    with flaky(tmp_path, "crash hang") as peer:
        first, second = (peer.ask({"x": np.ones(2)}, folder=str(tmp_path)) for _ in range(2))
    assert first["restarts"] == 2
    assert first["has data"]
    assert second == first | {"restarts": 0}
    assert_children_end(tmp_path)
    Table({"mlp": [flat({"DDP": first}), flat({"DDP": second})], "cnn": [flat({"DDP": second})]}).restarts()
    assert "| DDP crashed or hung, and was started again: times | 2 | 0 |" in capsys.readouterr().out
    Table({"cnn": [flat({"DDP": second})]}).restarts()
    assert "DDP" not in capsys.readouterr().out


def test_a_peer_that_always_crashes_ends_the_benchmark(tmp_path):
    with flaky(tmp_path, "crash " * 9) as peer, pytest.raises(RuntimeError, match="in a row"):
        peer.ask(folder=str(tmp_path))
    assert len(list(tmp_path.glob("*.pid"))) == MOST_RESTARTS + 1
    assert_children_end(tmp_path)


@pytest.mark.parametrize(("steps", "call", "warm_up"), [(600, 1, 0.1), (20, 5, 0.5), (20, 10, 0.5), (130, 128, 0.1)])
def test_the_time_of_a_step_leaves_out_compiling(steps, call, warm_up):
    ends = np.array([*range(call, steps, call), steps])
    seconds = 0.25 * ends + 30 + 7 * (ends >= steps * warm_up)
    log = SimpleNamespace(step=ends, seconds=seconds)
    assert step_seconds(SimpleNamespace(_steps=SimpleNamespace(workers=[log])), warm_up) == pytest.approx(0.25)


def test_a_run_of_one_call_has_no_time_of_a_step():
    log = SimpleNamespace(step=np.array([50]), seconds=np.array([31.0]))
    assert math.isnan(step_seconds(SimpleNamespace(_steps=SimpleNamespace(workers=[log]))))
