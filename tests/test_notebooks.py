import ast

import pytest

from tests.support import ROOT, on_tensorflow

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
REDUCED = "ROWS, EPOCHS, SEEDS, WORKERS, WINDOWS = 1024, 1, (0,), (2, 4), (1, 5)"
EXCEPT = {
    "5_writing_your_own_rule": "WORKERS = 4",
    "6_recommender": "EPOCHS, ALS_SETTINGS = 3, [(0.3, 5)]",
    "9_fine_tuning_a_pretrained_model": "ROWS = 64",
    "11_a_collapse_and_the_loop_that_catches_it": "ROWS, EPOCHS, WORKERS = 20_000, 2, 16",
}


def pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return sum("image/png" in output.get("data", {}) for output in outputs)


@on_tensorflow
@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_at_a_reduced_size_and_draws_the_plots_that_are_stored(path):
    import nbformat

    from notebooks.run import execute

    notebook = nbformat.read(path, as_version=4)
    stored = pictures(notebook)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    parameters.source = f"{REDUCED}\n{EXCEPT.get(path.stem, '')}"
    execute(notebook)
    assert pictures(notebook) == stored > 0
    if "quick_start" in path.name:
        assert "Epoch 1/1: 100%" in nbformat.writes(notebook), "the progress bar shows in Jupyter"
        stopped, gone_on = notebook.cells[-3].outputs[-1].text.splitlines(), notebook.cells[-1].outputs[-1].data
        assert stopped[-2].startswith("`trainer.model` holds the model as it was after")
        assert min(ast.literal_eval(each)["accuracy"] for each in (stopped[-1], gone_on["text/plain"])) > 0.6
    if "collapse" in path.name:
        assert "Staleness control helped DOWNPOUR" in nbformat.writes(notebook)
    if "recommender" in path.name:
        results = [output for cell in notebook.cells for output in cell.get("outputs", []) if "data" in output]
        first_day, second_day = (ast.literal_eval(output.data["text/plain"]) for output in results[-2:])
        assert min(first_day["two towers"], first_day["ALS"]) > 1.5 * first_day["popularity"] > 0.05
        before, after = second_day["first model"], second_day["second model"]
        assert after["new users"] > before["new users"] + 0.02 and after["old users"] > 0.9 * before["old users"]
