"""The folder of a run's segments stays small and right, and the room for tables is read as Linux tells it."""

import math
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from distkeras.driver.run_folder import RunFolder, in_format_of
from distkeras.embeddings import room
from distkeras.embeddings.files import TableFileError, TableFiles, write_segment
from distkeras.embeddings.ids import counted, hashed, hashes_of, parts_of
from distkeras.embeddings.rows import Rows
from distkeras.embeddings.store import Store
from distkeras.errors import RunError
from distkeras.protocol.tables import RowFormat, StoredTable, TableSpec

SPEC = TableSpec("table", 0, RowFormat(64, "float32", state=("accumulator",)), (0.1,), min_count=2)


def trained(store, ids):
    places = store.see(look_up := counted(np.asarray(ids)))
    store.write(places, store.read(look_up.ids, places).values + 1)
    return store


def contents(table):
    return [array.tolist() for array in Rows.end_to_end(list(table.blocks())).arrays]


def names(folder):
    return {file.name for file in Path(folder).iterdir()}


@pytest.mark.parametrize(("parts", "changed"), [(1, 5), (3, 20), (2, 1500)])
def test_a_long_chain_stays_short_and_small_and_is_seldom_written_again(tmp_path, parts, changed):
    random, store = np.random.default_rng(parts), trained(Store(SPEC), np.arange(2000).repeat(2))
    with closing(RunFolder(str(tmp_path), None)) as folder:
        stored = StoredTable(SPEC.format, (first := folder.write(SPEC.format, store.blocks()),))
        for _ in range(40):
            store.forget_changes()
            rows = Rows.end_to_end(list(trained(store, random.integers(2100, size=changed)).changes()))
            owners = parts_of(hashed(rows.ids), parts)
            new = [folder.write(SPEC.format, [rows[owners == part]], hashes_of(part, parts)) for part in range(parts)]
            folder.hold("snapshot", [stored := folder.extended(stored, new)])
            folder.clean()
            assert len(stored.segments) <= 16 * parts
            assert sum(segment.nbytes for segment in stored.segments) < 3.3 * first.nbytes
            assert names(folder.location) == {segment.name for segment in stored.segments}
        assert contents(TableFiles(stored)) == contents(store)
        assert (first in stored.segments) == (changed < 100)
    assert not names(tmp_path)


def test_segments_stay_while_they_are_needed_and_those_of_others_for_ever(tmp_path):
    store, holder = trained(Store(SPEC), [1, 1]), Store(SPEC)
    foreign = write_segment(str(tmp_path / "earlier"), SPEC.format, store.blocks())
    with closing(RunFolder(None, None)) as folder:
        pinned, held, unused = (folder.write(SPEC.format, store.blocks()) for _ in range(3))
        folder.pin(StoredTable(SPEC.format, (pinned,)), holder)
        folder.hold("snapshot", [StoredTable(SPEC.format, (foreign, pinned, held))])
        folder.hold("snapshot", [])
        folder.clean()
        assert names(location := folder.location) == {pinned.name, unused.name}
        del holder
        folder.clean()
        assert names(location) == {unused.name}
    assert not Path(location).exists()
    assert names(tmp_path / "earlier") == {foreign.name}


def test_a_scratch_folder_that_cannot_be_written_names_the_remedy(tmp_path):
    (tmp_path / "file").touch()
    with closing(RunFolder(str(tmp_path / "file"), None)) as folder, pytest.raises(TableFileError, match="table_dir"):
        folder.saving(folder.mark)


def test_state_that_was_dropped_does_not_come_back(tmp_path):
    bare = replace(SPEC, format=replace(SPEC.format, state=()), first_state=())
    without, whole = (
        write_segment(str(tmp_path), spec.format, trained(Store(spec), [7, 7]).blocks()) for spec in (bare, SPEC)
    )
    assert in_format_of(StoredTable(bare.format, (whole,)), SPEC) is None
    extensible = in_format_of(StoredTable(bare.format, (without,)), SPEC)
    assert np.all(TableFiles(extensible).find(np.array([7])).values[0, 1] == np.float32(0.1))


MACHINE = {"proc/meminfo": "MemTotal: 900 kB\nMemAvailable: 800 kB\n"}
SYSTEMS = {
    "no Linux": ({}, math.inf),
    "a machine": (MACHINE | {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "max\n"}, 800 * 1024),
    "a group above": (
        MACHINE
        | {"proc/self/cgroup": "0::/pod/task\n", "sys/fs/cgroup/pod/task/memory.max": "max\n"}
        | {"sys/fs/cgroup/pod/memory.max": "5000\n", "sys/fs/cgroup/pod/memory.current": "4000\n"}
        | {"sys/fs/cgroup/pod/memory.stat": "anon 3000\ninactive_file 30\nactive_file 4\n"},
        1034,
    ),
    "a container of version 1": (
        MACHINE
        | {"proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n"}
        | {"sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n", "sys/fs/cgroup/memory/memory.usage_in_bytes": "4000"}
        | {"sys/fs/cgroup/memory/memory.stat": "inactive_file 9\ntotal_inactive_file 30\n"},
        1030,
    ),
    "limited addresses": (
        MACHINE | {"proc/self/limits": "Max address space  4096  4096  bytes\n", "proc/self/status": "VmSize:\t3 kB\n"},
        1024,
    ),
}


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_free_memory_is_the_least_that_any_limit_leaves(tmp_path, system):
    files, expected = SYSTEMS[system]
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert room.free_memory(tmp_path) == expected


def test_this_machine_has_no_room_for_a_petabyte():
    space = room.Room("worker 3", "Use more workers.")
    space.take(2**25)
    with pytest.raises(RunError, match=r"memory of worker 3.* Use more workers"):
        space.take(2**50)
