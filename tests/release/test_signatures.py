"""Whatever call worked with a release still binds, to the same defaults."""

import json

import pytest

from tests.release.surface import describe
from tests.support import ROOT, run_python

RELEASES = {path.stem: json.loads(path.read_text()) for path in (ROOT / "tests/fixtures/api").glob("*.json")}
ASYNCHRONOUS = ["DOWNPOUR", "AGN", "ADAG", "DynSGD", "AEASGD", "EAMSGD", "Forecast", "Asynchronous"]
REMOVED = {  # parameters, each with its upgrade step in CHANGELOG.md
    "distkeras:advise": ["bandwidth", "latency"],
    "distkeras.predictors:ModelPredictor": ["custom_objects"],
    "distkeras.evaluators:ModelEvaluator": ["custom_objects"],
    **{f"distkeras.trainers:{name}": ["gentle_start"] for name in ASYNCHRONOUS},
}
CHANGED = {  # defaults, likewise
    name: {"batch_size KEYWORD_ONLY 32": "batch_size KEYWORD_ONLY None"}
    for name in ("distkeras:Trainer", "distkeras.trainers:AllReduce", "distkeras.trainers:EnsembleTrainer")
}
OF_EVERY_TRAINER = {"callback_steps KEYWORD_ONLY 50": "callback_steps KEYWORD_ONLY None"}


def still_promised(name, signature):
    signature = [OF_EVERY_TRAINER.get(each, each) for each in signature] if isinstance(signature, list) else signature
    signature = [CHANGED[name].get(each, each) for each in signature] if name in CHANGED else signature
    return [each for each in signature if each.split()[0] not in REMOVED[name]] if name in REMOVED else signature


def breaks(before, now):
    if "attribute" in (before, now):
        return before != now
    positional = [parameter for parameter in before if "POSITIONAL" in parameter]
    required = [parameter for parameter in now if parameter.endswith(" required") and " VAR_" not in parameter]
    return now[: len(positional)] != positional or not set(required) <= set(before) <= set(now)


@pytest.mark.parametrize("release", ["dfb0396", "63872ac"])
def test_every_released_signature_holds(release):
    assert len(RELEASES[release]) > 150
    promised = {name: still_promised(name, signature) for name, signature in RELEASES[release].items()}
    assert {name: describe(name) for name, before in promised.items() if breaks(before, describe(name))} == {}


@pytest.mark.parametrize("name", REMOVED)
def test_the_changelog_has_each_removed_parameter(name):
    entries = [line for line in (ROOT / "CHANGELOG.md").read_text().splitlines() if f"`{name.split(':')[1]}`" in line]
    assert any(all(f"`{parameter}`" in entry for parameter in REMOVED[name]) for entry in entries)


@pytest.mark.parametrize("name", CHANGED)
def test_the_changelog_has_each_changed_default(name):
    entries = [line for line in (ROOT / "CHANGELOG.md").read_text().splitlines() if f"`{name.split(':')[1]}`" in line]
    for before in CHANGED[name]:
        parameter, _, default = before.split()
        assert any(f"`{parameter}={default}`" in entry for entry in entries)


@pytest.mark.parametrize("before", OF_EVERY_TRAINER)
def test_the_changelog_has_each_default_that_changed_for_every_trainer(before):
    parameter, _, default = before.split()
    assert f"`{parameter}={default}`" in (ROOT / "CHANGELOG.md").read_text()


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        (["a POSITIONAL_OR_KEYWORD required", "c KEYWORD_ONLY 2", "b KEYWORD_ONLY 1"], False),
        (["a POSITIONAL_OR_KEYWORD required", "b KEYWORD_ONLY 1", "c KEYWORD_ONLY required"], True),
        (["c POSITIONAL_OR_KEYWORD 0", "a POSITIONAL_OR_KEYWORD required", "b KEYWORD_ONLY 1"], True),
        (["a POSITIONAL_OR_KEYWORD required", "b KEYWORD_ONLY 2"], True),
        (["a POSITIONAL_OR_KEYWORD required"], True),
    ],
)
def test_what_counts_as_a_break(now, broken):
    assert breaks(["a POSITIONAL_OR_KEYWORD required", "b KEYWORD_ONLY 1"], now) == broken


def test_the_demo_keeps_its_flags(tmp_path):
    usage = run_python(
        "import runpy, sys; sys.argv[1:] = ['-h']; runpy.run_module('distkeras.demo', run_name='__main__')",
        cwd=tmp_path,
    )
    assert "--output" in usage
    assert "--epochs" in usage
