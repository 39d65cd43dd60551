"""Tables in files give what a table in memory gives."""

import json
import pickle
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from distkeras.checkpoints.files import Files
from distkeras.embeddings import ids as ids_module
from distkeras.embeddings.files import (
    TableFileError,
    TableFiles,
    compacted,
    link_folder,
    open_folder,
    pages,
    segments,
    write_folder,
    write_segment,
)
from distkeras.embeddings.ids import HASHES, as_ids, hashed, hashes_of
from distkeras.embeddings.rows import Rows
from distkeras.embeddings.store import Store
from distkeras.protocol.tables import RowFormat, StoredTable, TableSpec
from tests.checkpoints.test_folder import SECRET, s3  # noqa: F401

FIXTURE = Path(__file__).parents[1] / "fixtures" / "table-v1"
FORM = RowFormat(4, "float32", state=("momentum",))


def ids_of(numbers, form):
    if form.has_texts:
        return as_ids(np.array([f"é\0{n}" * (n % 3 + 1) if n else "" for n in numbers.tolist()], object))
    return numbers.astype(np.int64) * (2**61 + 1)


def random_rows(random, form, count, among):
    numbers = random.choice(among, count, replace=False)
    made = numbers % 5 != 1
    values = (random.normal(size=(count, *form.shape)) * made[:, None, None]).astype(form.dtype)
    return Rows(ids_of(numbers, form), random.integers(1, 99, count), made, values)


def store_of(form, *parts):
    store = Store(TableSpec("table", 0, form, (0.0,) * len(form.state)))
    store.load(parts)
    return store


def chain(folder, form, among, rounds=4, seed=0):
    """Segments that overlap, from changing numbers of owners, and the store that they add up to."""
    random, store, written = np.random.default_rng(seed), store_of(form), []
    for _ in range(rounds):
        rows = random_rows(random, form, random.integers(among // 2 + 1), among)
        store.put(rows)
        for part in range(parts := int(random.integers(1, 4))):
            hashes = hashes_of(part, parts)
            written.append(write_segment(str(folder), form, store_of(form, rows).blocks(hashes), hashes))
    return StoredTable(form, tuple(written)), store


def assert_same(rows, expected):
    for array, other in zip(rows.arrays, expected.arrays, strict=True):
        assert array.dtype == other.dtype and np.array_equal(array, other)


def assert_same_table(table, store, among):
    ids = ids_of(np.random.default_rng(0).permutation(among + 9), store.format)
    for state in (True, False):
        for some in (ids, ids[:3], ids[:0]):
            assert_same(table.find(some, state=state), store.find(some, state=state))
        for hashes in (HASHES, hashes_of(1, 5), hashes_of(4, 5)):
            none = store.find(ids[:0], state=state)
            assert_same(*(Rows.end_to_end([none, *each.blocks(hashes, state=state)]) for each in (table, store)))


@pytest.mark.contract
@pytest.mark.beyond_core
@pytest.mark.parametrize("among", [1, 130, 9000])
@pytest.mark.parametrize("form", [FORM, RowFormat(3, "float16", has_texts=True), RowFormat(300, "float64")], ids=str)
def test_the_last_segment_that_has_an_id_counts(tmp_path, form, among):
    stored, store = chain(tmp_path, form, among, seed=among)
    assert_same_table(TableFiles(stored), store, among)
    assert_same_table(TableFiles(compacted(stored, str(tmp_path))), store, among)


def test_a_folder_can_be_moved_and_needs_nothing_else(tmp_path):
    stored, store = chain(tmp_path / "run", FORM, 500)
    link_folder(stored, tmp_path / "linked")
    write_folder(store, tmp_path / "written")
    shutil.rmtree(tmp_path / "run")
    for name in ("linked", "written"):
        table = open_folder((tmp_path / name).rename(tmp_path / f"moved {name}"))
        assert_same_table(pickle.loads(pickle.dumps(table)), store, 500)
        with pytest.raises(TableFileError, match="holds a table already"):
            write_folder(store, table.location)


def test_a_folder_that_cannot_be_made_whole_is_left_empty(tmp_path):
    stored, _ = chain(tmp_path / "run", FORM, 50)
    (tmp_path / "run" / stored.segments[-1].name).unlink()
    with pytest.raises(TableFileError, match=stored.segments[-1].name):
        link_folder(stored, tmp_path / "linked")
    assert not list((tmp_path / "linked").iterdir())
    TableFiles(replace(stored, segments=stored.segments[:-1])).check()


def fixture_rows(has_texts):
    ids = np.array([b"", b"\xff\0", "né".encode()], object) if has_texts else np.array([-(2**63), 0, 2**53 + 1])
    values = np.arange(24, dtype=np.float32).reshape(3, 2, 4) * np.array([1, 0, 1], np.float32)[:, None, None]
    return Rows(ids, np.array([7, 1, 3]), np.array([True, False, True]), values)


@pytest.mark.contract
@pytest.mark.parametrize("kind", ["integers", "texts"])
def test_a_folder_of_version_1_opens(kind):
    expected = fixture_rows(kind == "texts")
    assert_same(open_folder(FIXTURE / kind).find(expected.ids), expected)


def test_texts_that_share_a_hash_stay_apart(tmp_path, monkeypatch):
    """More of them than a group of keys holds."""
    real = ids_module.pd.util.hash_array
    monkeypatch.setattr(ids_module.pd.util, "hash_array", lambda *args, **more: real(*args, **more) >> 62 << 62)
    stored, store = chain(tmp_path, replace(FORM, has_texts=True), 2000)
    ids, table = ids_of(np.arange(2000), store.format), TableFiles(stored)
    assert len(set(hashed(ids).tolist())) == 4
    assert_same(table.find(ids), store.find(ids))
    whole = Rows.end_to_end(list(table.blocks()))
    assert len(whole) == len(store)
    assert_same(whole, store.find(whole.ids))


def test_state_that_a_segment_lacks_starts_afresh(tmp_path):
    old, store = chain(tmp_path, FORM, 200)
    stored, ids = StoredTable(replace(FORM, state=("sum", "momentum")), old.segments), ids_of(np.arange(200), FORM)
    with pytest.raises(ValueError, match="first_state"):
        TableFiles(stored).find(ids)
    rows, before = TableFiles(replace(stored, first_state=(0.5, 0.0))).find(ids), store.find(ids)
    np.testing.assert_array_equal(rows.values[:, [0, 2]], before.values)
    np.testing.assert_array_equal(rows.values[:, 1, 0], 0.5 * before.made)


def test_a_segment_says_whether_its_vectors_are_finite(tmp_path):
    rows = fixture_rows(False)
    for array, is_finite in ((1, True), (0, False)):
        rows.values[0, array, 0] = np.inf
        assert write_segment(str(tmp_path), FORM, store_of(FORM, rows).blocks()).is_finite is is_finite


def test_a_failed_write_leaves_no_file(tmp_path):
    (block,) = store_of(FORM, fixture_rows(False)).blocks()
    for blocks, hashes in (([block[::-1]], HASHES), ([block, block], HASHES), ([block], range(5))):
        with pytest.raises(ValueError, match="in their order"):
            write_segment(str(tmp_path), FORM, blocks, hashes)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("harm", ["missing", "cut", "flipped", "zeroed"])
def test_a_harmed_file_is_an_error(tmp_path, harm):
    store = store_of(FORM, rows := random_rows(np.random.default_rng(0), FORM, 900, 900))
    table = write_folder(store, tmp_path)
    file = tmp_path / table.stored.segments[0].name
    data = bytearray(file.read_bytes())
    data[5000] ^= harm == "flipped"
    if harm == "zeroed":
        data[8192:12288] = bytes(4096)
    file.write_bytes(data[:-1] if harm == "cut" else data)
    if harm == "missing":
        file.unlink()
    for read in (lambda: table.find(rows.ids), lambda: list(open_folder(tmp_path).blocks())):
        with pytest.raises(TableFileError, match=f"{file.name} in {tmp_path}"):
            read()


def test_a_listing_that_cannot_be_used_is_an_error(tmp_path):
    with pytest.raises(TableFileError, match="every executor can read"):
        open_folder(tmp_path)
    text = (FIXTURE / "texts" / "table.json").read_text()
    later = json.dumps(json.loads(text) | {"version": 2})
    for listing, cause in ((later, "upgrade"), (text[:40], "damaged"), (text.replace("rows-", "../rows-"), "damaged")):
        (tmp_path / "table.json").write_text(listing)
        with pytest.raises(TableFileError, match=cause):
            open_folder(tmp_path)


def test_a_store_holds_a_table_and_its_credentials_go_nowhere(tmp_path, s3, monkeypatch):  # noqa: F811
    monkeypatch.setattr(pages, "_CACHED", 3)
    stored, store = chain(tmp_path, FORM, 9000, rounds=2)
    table = open_folder(link_folder(stored, place := s3("own/team/runs/linked")).location)
    assert_same_table(table, store, 9000)
    assert len(pages._cache) == 3
    copied = write_folder(table, s3("own/team/runs/copied"))
    assert SECRET not in repr(table) + Files(place).read("table.json").decode()
    Files(copied.location).delete(copied.stored.segments[0].name)
    with pytest.raises(TableFileError) as raised:
        copied.find(ids_of(np.arange(9), FORM))
    assert SECRET not in str(raised.value) and raised.value.__cause__ is None


def test_memory_and_reads_do_not_grow_with_the_table(tmp_path, monkeypatch):
    for module, name in ((segments, "BLOCK_BYTES"), (pages, "_BYTES_AT_ONCE")):
        monkeypatch.setattr(module, name, 2**18)
    form, random = RowFormat(64, "float32"), np.random.default_rng(0)
    stores = [store_of(form, random_rows(random, form, 8000, 100_000)) for _ in range(12)]
    stored = StoredTable(form, tuple(write_segment(str(tmp_path), form, each.blocks()) for each in stores))
    tracemalloc.start()
    table = TableFiles(compacted(stored, str(tmp_path)))
    table.find(ids_of(np.arange(0, 100_000, 50), form))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.stored.segments[0].nbytes / 3

    read, counts = pages.PagedFile._read, []
    monkeypatch.setattr(pages.PagedFile, "_read", lambda self, some: counts.append(len(some)) or read(self, some))
    assert table.find(next(stores[0].blocks()).ids[::1000]).counts.all()
    assert sum(counts) <= 8 * 4
