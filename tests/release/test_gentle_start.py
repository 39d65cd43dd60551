"""What release 63872ac stored with `gentle_start=True` opens, and trains at the full rate."""

import shutil

import pytest

from distkeras import Comparison, compare
from distkeras.checkpoints.folder import Folder
from distkeras.ml import KerasEstimator
from tests.release.gentle_start import DATA, trainer
from tests.support import ROOT

STORED = ROOT / "tests/fixtures/gentle-start"


def test_a_stage_says_what_has_changed_and_keeps_its_other_options(spark):
    with pytest.warns(UserWarning, match="`gentle_start=True`, which no longer exists"):
        loaded = KerasEstimator.load(str(STORED / "stage")).trainer
    assert (loaded.staleness_control, loaded.max_staleness, loaded.num_workers) == (True, 3, 4)
    assert loaded.simulate(DATA).get_weights()[1] == pytest.approx(-0.4, rel=1e-4)


@pytest.mark.slow
def test_a_stage_keeps_staleness_control_off(spark, tmp_path):
    KerasEstimator(trainer(staleness_control=False)).save(str(tmp_path / "stage"))
    assert KerasEstimator.load(str(tmp_path / "stage")).trainer.staleness_control is False


def test_a_checkpoint_from_the_middle_of_the_rise_is_continued(tmp_path):
    folder = shutil.copytree(STORED / "checkpoint", tmp_path / "run")
    stored = Folder(folder, resume=True).found.model.trainable[1]
    assert -0.2 < stored < -0.1, "the full rate would have given -0.4"
    resumed = trainer(num_epoch=10, checkpoint_dir=folder, resume=True)
    assert resumed.simulate(DATA).get_weights()[1] == pytest.approx(stored - 9 * 0.4, rel=1e-4)
    assert list(resumed.history.epochs["rows"]) == [80] * 10
    assert "afresh" not in resumed.history.events.set_index("kind")["detail"]["resume"]


def test_a_comparison_still_names_it_and_has_no_interventions():
    loaded = Comparison.load(STORED / "comparison.json")
    assert loaded.table[["options", "interventions"]].values.tolist() == [["gentle_start=True", 0], ["", 0]]
    assert "gentle_start=True" in repr(loaded)
    assert "control" not in loaded.verdict


def test_a_results_folder_stays_whole(tmp_path):
    folder = shutil.copytree(STORED / "results", tmp_path / "runs")
    with pytest.warns(UserWarning, match="are made again"):
        result = compare({"gentle": trainer()}, DATA, validation=DATA, simulate=True, results_dir=folder)
    assert result.table["final"].item() == pytest.approx(99 - 0.4)
    assert all((folder / path.name).read_bytes() == path.read_bytes() for path in (STORED / "results").iterdir())
    kept = [Comparison.load(path).table["options"].item() for path in folder.glob("DOWNPOUR-*")]
    assert sorted(kept) == ["", "gentle_start=True"]
