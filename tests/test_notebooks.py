"""Notebooks run in a real kernel."""

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.processes import ROOT


def execute(notebook, folder):
    return NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_plots(path, tmp_path):
    outputs = [out for cell in execute(nbformat.read(path, 4), tmp_path).cells for out in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


def test_an_error_on_a_rank_quotes_the_cell(tmp_path):
    cells = [
        'import fzero as fz\nmesh = fz.Mesh(data=2, device="cpu")',
        'def f():\n    return 1 / fz.axis_index("data")',
        "try: fz.shard_map(f, mesh, in_specs=(), out_specs=fz.P())()\nexcept fz.RankError as error: print(error)",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    assert 'return 1 / fz.axis_index("data")' in execute(notebook, tmp_path).cells[-1].outputs[0].text
