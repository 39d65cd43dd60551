import hashlib
import itertools
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pyarrow as pa
import pytest
from keras.callbacks import LambdaCallback
from pyarrow import fs

from distkeras import DistKerasError, Trainer
from distkeras.checkpoints import claim, format, locations
from distkeras.checkpoints.files import Files
from distkeras.checkpoints.folder import Folder, within, without_secrets
from distkeras.checkpoints.format import HistoryPart
from distkeras.errors import CheckpointError
from distkeras.trainers import EnsembleTrainer
from tests.records import checkpoint
from tests.support import ROOT, blobs, classifier, distance

SECRET = "hunter" + "2"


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

    monkeypatch.setattr(
        locations, "fs", SimpleNamespace(**vars(fs) | {"FileSystem": SimpleNamespace(from_uri=from_uri)})
    )
    folder = Folder("abfs://box/run", resume=False)
    folder.probe()
    names = [folder.write(checkpoint(number)) for number in range(3)]
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == names[1:]
    assert Folder("abfs://box/run", resume=True).found.content == 2
    if not is_mounted:
        for name in names[1:]:
            (tmp_path / "run" / name).write_bytes(b"")
        assert Folder("abfs://box/run", resume=True).found is None, "an upload that was never finished"


@pytest.fixture(scope="module")
def s3():
    """Gives the URI of a new folder. As for a role that has only a prefix, all else in the bucket "own" is denied."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug import Request, Response
    from werkzeug.serving import make_server

    def guarded(environ, respond):
        request = Request(environ, shallow=True)
        key = request.path.removeprefix("/own").strip("/") or request.args.get("prefix", "")
        if is_guarded and request.path.startswith("/own") and not key.startswith("team/runs/"):
            return Response("<Error><Code>AccessDenied</Code></Error>", 403)(environ, respond)
        return moto(environ, respond)

    def uri(path=None, scheme="s3"):
        options = f"region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{server.port}"
        return f"{scheme}://someone:{SECRET}@{path or f'own/team/runs/{next(numbers)}'}?{options}"

    moto, numbers, is_guarded = DomainDispatcherApplication(create_backend_app), itertools.count(), False
    server = make_server("127.0.0.1", 0, guarded, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        Files(f"{uri('own')}&allow_bucket_creation=true").probe()
        is_guarded = True
        yield uri
    server.shutdown()


@pytest.fixture(params=["disk", "store"])
def place(request, tmp_path):
    return str(tmp_path / "run") if request.param == "disk" else request.getfixturevalue("s3")()


@pytest.fixture
def elsewhere(monkeypatch, tmp_path):
    """From the call on, new runs are as on another machine: they do not see the locks of earlier ones."""

    def move():
        monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))

    return move


def contents(place):
    files = Files(place)
    return {name: files.read(name) for name in files.listing() if not name.startswith(".claim")}


def vanish(place):
    files = Files(place)
    for name in files.listing():
        files.delete(name)
    if files.is_local:
        os.rmdir(place)


def test_an_object_store(s3):
    def trainer(epochs, location):
        return Trainer(classifier(), num_workers=2, num_epoch=epochs, seed=0, checkpoint_dir=location, resume=True)

    uri = s3("bucket/runs/one")
    for bad in (uri, f"{uri}&colour=red", uri.replace("bucket", "bu cket:x"), s3("bucket/a", "s3a") + "&a b"):
        with pytest.raises(DistKerasError, match=r"Cannot \w+ checkpoints in s3a?://bu") as raised:
            trainer(1, bad).simulate(blobs())
        assert SECRET not in "".join(traceback.format_exception(raised.value))
    trainer(3, f"{uri}&allow_bucket_creation=true").simulate(blobs())
    resumed = trainer(4, uri)
    trained = resumed.simulate(blobs())
    assert distance(trained, Trainer(classifier(), num_workers=2, num_epoch=4, seed=0).simulate(blobs())) == 0
    assert re.search("Resumed from s3://bucket/runs/one.* after 3 epochs", " ".join(resumed.history.events["detail"]))


def test_a_role_that_has_only_a_prefix_and_hadoops_scheme(s3):
    with Folder(s3("own/team/runs/hadoop", "s3a"), resume=False) as folder:
        folder.probe()
        names = [folder.write(checkpoint(number)) for number in range(3)]
    assert sorted(Files(s3("own/team/runs/hadoop")).listing()) == names[1:]
    with pytest.raises(CheckpointError, match=r"Cannot read checkpoints in s3://own/other.*ACCESS_DENIED"):
        Folder(s3("own/other"), resume=False)


@pytest.mark.parametrize(
    ("given", "opened"),
    [
        ("S3N://bucket/a", "s3://bucket/a"),
        ("wasbs://box@me.blob.core.windows.net/a", "abfss://box@me.dfs.core.windows.net/a"),
        ("abfss://box@me.dfs.core.windows.net/a", "abfss://box@me.dfs.core.windows.net/a"),
        ("gs://bucket/a", "gs://bucket/a?retry_limit_seconds=20"),
        ("gs://bucket/a?retry_limit_seconds=99", "gs://bucket/a?retry_limit_seconds=99"),
        ("dbfs:/mnt/a/", "/dbfs/mnt/a"),
        ("dbfs:///Volumes/main/ml/runs/a", "/Volumes/main/ml/runs/a"),
        ("C:/runs/a", "C:/runs/a"),
    ],
)
def test_the_names_that_spark_users_write(monkeypatch, given, opened):
    monkeypatch.setattr(os.path, "isdir", lambda path: path in ("/dbfs", "/Volumes/main/ml/runs"))
    assert locations.for_arrow(given) == opened


def test_a_file_uri_with_one_slash(tmp_path):
    filled(tmp_path)
    assert Folder(f"file:{tmp_path}", resume=True).found.content == 3


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("dbfs:/runs/a", "this machine has no /dbfs.*Give a volume"),
        ("dbfs:/Volumes/no/such/volume/a", "this machine has no /Volumes/no/such/volume,"),
        ("abfss://team@onelake.dfs.fabric.microsoft.com/a", "OneLake. Give the mounted path"),
        ("adl://account/a", "Unrecognized filesystem type.*not through Spark. Give a path"),
    ],
)
def test_a_place_that_cannot_be_reached_is_refused_at_once(given, message):
    with pytest.raises(CheckpointError, match=message):
        Folder(given, resume=False)


@pytest.mark.slow
def test_a_google_store_that_does_not_answer_is_given_up():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"gs://anonymous@bucket/a?scheme=http&endpoint_override=127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(CheckpointError, match=r"Cannot read checkpoints in gs://.*Retry policy exhausted"):
            Folder(uri, resume=False)


def test_a_second_run_is_refused_and_a_reader_is_not(place):
    late = Folder(place, resume=True)
    with Folder(place, resume=False) as first:
        first.write(checkpoint(1))
        with pytest.raises(CheckpointError, match=rf"in use by another run \(process {os.getpid()} on ") as raised:
            late.__enter__()
        assert SECRET not in str(raised.value)
        first.write(checkpoint(2))
        assert Folder(place, resume=True).found.content == 2
    with late:
        assert late.found.content == 2, "what the first run wrote after this one had looked"
    assert len(Files(place).listing()) == 2


def test_a_large_file_is_read_as_bytes_unless_it_is_asked_for_spilled(tmp_path, monkeypatch):
    monkeypatch.setattr("distkeras.arrays.SPILL_FROM", 1)
    (files := Files(tmp_path)).put("run.json", [b"[1]"])
    assert files.read("run.json").decode() == "[1]"
    assert (spilled := files.read_spilled("run.json"))[:] == b"[1]"
    assert not isinstance(spilled, bytes)


def test_a_reader_looks_again_if_the_run_has_moved_on(tmp_path, monkeypatch):
    def overtaken(files, name):
        monkeypatch.undo()
        for content in (2, 3):
            folder.write(checkpoint(content))
        return files.read_spilled(name)

    with Folder(tmp_path, resume=False) as folder:
        folder.write(checkpoint(1))
        monkeypatch.setattr(Files, "read_spilled", overtaken)
        assert Folder(tmp_path, resume=True).found.content == 3


def test_of_runs_that_begin_together_one_gets_the_folder(place):
    def begin(folder):
        together.wait(60)
        try:
            return stack.enter_context(folder)
        except CheckpointError:
            return None

    together = threading.Barrier(4)
    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        assert len(list(filter(None, pool.map(begin, [Folder(place, resume=False) for _ in range(4)])))) == 1


def test_a_live_run_on_another_machine_is_known_by_its_renewals(place, elsewhere, monkeypatch):
    monkeypatch.setattr(claim, "RENEW_SECONDS", 0.2)
    with Folder(place, resume=False) as first:
        elsewhere()
        with pytest.raises(CheckpointError, match="in use by another run"):
            Folder(place, resume=False).__enter__()
        first.write(checkpoint())


HOLDING = """
import sys
from distkeras.checkpoints.folder import Folder
with Folder(sys.argv[1], resume=False):
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("place", ["disk", pytest.param("store", marks=pytest.mark.slow)], indirect=True)
def test_a_killed_driver_does_not_hold_up_its_restart(place, monkeypatch):
    monkeypatch.setattr(claim, "LAPSE_SECONDS", 120)
    command = [sys.executable, "-c", HOLDING, place]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        assert driver.stdout.readline() == b"held\n"
        with pytest.raises(CheckpointError, match=f"process {driver.pid} on {socket.gethostname()}"):
            Folder(place, resume=True).__enter__()
        driver.kill()
    with Folder(place, resume=True) as folder:
        name = folder.write(checkpoint())
    assert list(Files(place).listing()) == [name] == ["checkpoint-000001.distkeras"], "no claim had to lapse"


def test_a_copy_of_a_live_runs_folder_is_free(tmp_path):
    with Folder(tmp_path / "run", resume=False) as first:
        first.write(checkpoint())
        with Folder(shutil.copytree(tmp_path / "run", tmp_path / "copy"), resume=True) as second:
            assert second.write(checkpoint()) == "checkpoint-000002.distkeras", "no claim had to lapse"


def assert_stays_out(folder, place):
    before = contents(place)
    for write in (folder.write, lambda _: folder.write_part(HistoryPart()), folder.write):
        with pytest.raises(CheckpointError, match="Another run has taken"):
            write(checkpoint(99))
    assert contents(place) == before


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_run_that_stalls_in_a_write_loses_its_folder_and_harms_nothing(place, elsewhere, monkeypatch, has_ended):
    def stalling(files, name, pieces):
        monkeypatch.setattr(Files, "put", put)
        elsewhere()
        with monkeypatch.context() as patch:
            patch.setattr(claim, "LAPSE_SECONDS", 0)
            second = later.enter_context(Folder(place, resume=True))
        second.write(checkpoint(7))
        theirs.update(contents(place))
        if has_ended:
            later.close()
        put(files, name, pieces)

    monkeypatch.setattr(claim, "RENEW_SECONDS", 0.1)
    monkeypatch.setattr(claim.Claim, "_keep", lambda _: None)  # a process that stands still renews nothing
    put, theirs = Files.put, {}
    with ExitStack() as later, Folder(place, resume=False) as first:
        first.write(checkpoint(1))
        monkeypatch.setattr(Files, "put", stalling)
        with pytest.raises(CheckpointError, match="Another run has taken"):
            first.write(checkpoint(2))
        assert theirs.items() <= contents(place).items()
        assert_stays_out(first, place)
        assert Folder(place, resume=True).found.content == 7


def test_a_folder_that_vanished_is_made_and_claimed_again(place):
    with Folder(place, resume=False) as folder:
        part = folder.write_part(HistoryPart())
        folder.write(checkpoint(1))
        vanish(place)
        assert not folder.has(part)
        folder.write(checkpoint(2))
        with pytest.raises(CheckpointError, match="in use by another run"):
            Folder(place, resume=True).__enter__()
    assert Folder(place, resume=True).found.content == 2


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_folder_that_was_deleted_for_another_run_is_left_to_that(place, monkeypatch, has_ended):
    monkeypatch.setattr(claim, "RENEW_SECONDS", 20)
    with ExitStack() as later, Folder(place, resume=False) as first:
        first.write(checkpoint(1))
        vanish(place)
        second = later.enter_context(Folder(place, resume=False))
        second.write(checkpoint(1234))  # under the same name
        if has_ended:
            later.close()
        assert_stays_out(first, place)
        if not has_ended:
            second.write(checkpoint())


@pytest.mark.parametrize("kind", [Trainer, pytest.param(EnsembleTrainer, marks=pytest.mark.slow)])
def test_a_trainer_holds_its_folder_until_its_run_ends(tmp_path, kind):
    def trainer(*callbacks):
        return kind(classifier(), num_workers=2, checkpoint_dir=tmp_path, callbacks=callbacks, verbose=0)

    with pytest.raises(CheckpointError, match="in use by another run"):
        trainer(LambdaCallback(on_train_begin=lambda _: trainer().simulate(blobs()))).simulate(blobs())
    assert not list(tmp_path.rglob(".claim-*"))
