import hashlib
import re
import traceback
from types import SimpleNamespace

import pyarrow as pa
import pytest
from pyarrow import fs

from distkeras import DistKerasError, Trainer
from distkeras.checkpoints import folder as folders
from distkeras.checkpoints import format
from distkeras.checkpoints.folder import Folder, within, without_secrets
from tests.records import checkpoint
from tests.support import blobs, classifier, distance


def filled(path, count=3):
    folder = Folder(path, resume=False)
    folder.probe()
    for number in range(count):
        folder.write(checkpoint(number + 1))
    return sorted(path.glob("checkpoint-*"))


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"", lambda data: data.replace(b"3", b"4", 1)])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(tmp_path, damage):
    (tmp_path / "notes.txt").write_text("mine")
    older, newest = filled(tmp_path)
    newest.write_bytes(damage(newest.read_bytes() + b"3"))
    with pytest.warns(UserWarning, match="checkpoint-000003.distkeras in .* is damaged"):
        folder = Folder(tmp_path, resume=True)
    assert folder.found.content == 2
    folder.write(checkpoint())
    assert sorted(path.name for path in tmp_path.iterdir()) == [older.name, "checkpoint-000004.distkeras", "notes.txt"]


def test_a_run_does_not_begin_anew_over_checkpoints_that_are_all_damaged(tmp_path):
    for path in filled(tmp_path):
        path.write_bytes(b"junk")
    with pytest.warns(UserWarning), pytest.raises(DistKerasError, match=r"Every checkpoint .* is damaged"):
        Folder(tmp_path, resume=True)


def test_a_later_format_is_not_taken_for_damage(tmp_path):
    body = format.MAGIC + (format.VERSION + 1).to_bytes(4) + b"anything"
    filled(tmp_path)[-1].write_bytes(body + hashlib.sha256(body).digest())
    with pytest.raises(DistKerasError, match=f"format version {format.VERSION + 1}.*Upgrade"):
        Folder(tmp_path, resume=True)


@pytest.mark.parametrize(
    ("given", "inside", "shown"),
    [
        ("runs/a?b", "runs/a?b/x", "runs/a?b"),
        ("s3://id:se/cr@t@bucket/a/?region=eu", "s3://id:se/cr@t@bucket/a/x?region=eu", "s3://bucket/a/?region=eu"),
        ("abfss://box@account/a?sv=1&sig=abc", "abfss://box@account/a/x?sv=1&sig=abc", "abfss://box@account/a"),
    ],
)
def test_locations(given, inside, shown):
    assert (within(given, "x"), without_secrets(given)) == (inside, shown)


@pytest.mark.parametrize("is_mounted", [False, True])
def test_a_store_that_cannot_move_a_file(tmp_path, monkeypatch, is_mounted):
    """As Azure Blob, through its URI or mounted as a folder."""

    class Store(fs.SubTreeFileSystem):
        type_name = "local" if is_mounted else "abfs"

        def move(self, source, target):
            raise pa.ArrowNotImplementedError("Move is not implemented")

    def from_uri(uri):
        return Store(str(tmp_path), fs.LocalFileSystem()), "run"

    monkeypatch.setattr(folders, "fs", SimpleNamespace(**vars(fs) | {"FileSystem": SimpleNamespace(from_uri=from_uri)}))
    folder = Folder("abfs://box/run", resume=False)
    folder.probe()
    names = [folder.write(checkpoint(number)) for number in range(3)]
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == names[1:]
    assert Folder("abfs://box/run", resume=True).found.content == 2
    if not is_mounted:
        for name in names[1:]:
            (tmp_path / "run" / name).write_bytes(b"")
        assert Folder("abfs://box/run", resume=True).found is None, "an upload that was never finished"


def test_an_object_store(monkeypatch):
    from moto.server import ThreadedMotoServer

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server, secret = ThreadedMotoServer("127.0.0.1", 0, verbose=False), "hunter" + "2"
    server.start()
    try:
        options = f"region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{server.get_host_and_port()[1]}"
        uri = f"s3://someone:{secret}@bucket/runs/one?{options}"

        def trainer(epochs, location):
            return Trainer(classifier(), num_workers=2, num_epoch=epochs, seed=0, checkpoint_dir=location, resume=True)

        for bad in (uri, f"{uri}&colour=red", uri.replace("bucket", "bu cket:x")):
            with pytest.raises(DistKerasError, match=r"Cannot \w+ checkpoints in s3://bu") as raised:
                trainer(1, bad).simulate(blobs())
            assert secret not in "".join(traceback.format_exception(raised.value))
        trainer(3, f"{uri}&allow_bucket_creation=true").simulate(blobs())
        resumed = trainer(4, uri)
        trained = resumed.simulate(blobs())
    finally:
        server.stop()
    assert distance(trained, Trainer(classifier(), num_workers=2, num_epoch=4, seed=0).simulate(blobs())) == 0
    assert re.search("Resumed from s3://bucket/runs/one.* after 3 epochs", " ".join(resumed.history.events["detail"]))
