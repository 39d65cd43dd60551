"""Tables in files give what a table in memory gives."""

import pickle
import shutil

import numpy as np
import pytest

from distkeras.embeddings.files import (
    TableFileError,
    TableFiles,
    compacted,
    link_folder,
    open_folder,
    write_folder,
    write_segment,
)
from distkeras.embeddings.ids import HASHES, as_ids, hashes_of
from distkeras.embeddings.rows import Rows
from distkeras.embeddings.store import Store
from distkeras.protocol.tables import RowFormat, StoredTable, TableSpec

pytestmark = pytest.mark.contract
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
    random, store, segments = np.random.default_rng(seed), store_of(form), []
    for _ in range(rounds):
        rows = random_rows(random, form, random.integers(among // 2 + 1), among)
        store.put(rows)
        for part in range(parts := int(random.integers(1, 4))):
            hashes = hashes_of(part, parts)
            segments.append(write_segment(str(folder), form, store_of(form, rows).blocks(hashes), hashes))
    return StoredTable(form, tuple(segments)), store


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
