"""The floors are the versions that are tested, and low enough for the platforms' own libraries."""

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.support import ROOT

NAMES = ("pyspark", "numpy", "pandas", "pyarrow", "tensorflow")
PLATFORMS = {
    "Databricks 16.4 ML": ("3.5", "1.26", "1.5.3", "15", "2.17"),
    "Databricks 17.3 ML": ("4.0", "2.1", "2.2", "19", "2.19"),
    "Fabric 1.3": ("3.5", "1.26", "2.1", "14"),
    "Fabric 2.0": ("4.1", "2.4", "2.3", "24"),
}


def specifiers(*files):
    lines = [line for name in files for line in (ROOT / f"requirements/{name}.txt").read_text().splitlines()]
    return {each.name: each.specifier for each in (Requirement(line) for line in lines if line[0] != "#")}


def test_the_oldest_environment_has_every_floor():
    oldest = specifiers("oldest")
    for name, allowed in specifiers("core", "default").items():
        for floor in (Version(each.version).release for each in allowed if each.operator == ">="):
            (pinned,) = oldest.pop(name)
            assert Version(pinned.version).release[: len(floor)] == floor, name
    assert not oldest


@pytest.mark.parametrize("platform", PLATFORMS)
def test_pip_has_no_reason_to_replace_a_platforms_libraries(platform):
    allowed = specifiers("core", "default")
    assert [
        name for name, version in zip(NAMES, PLATFORMS[platform], strict=False) if version not in allowed[name]
    ] == []
