"""Notebooks are stored with their outputs, and run in a real kernel."""

import re

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.processes import ROOT

each_notebook = pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)

# Not a closing tag, a URL, a relative link or a division.
ABSOLUTE_PATH = re.compile(r"(?<![\w.<:/])/[\w.-]+/[\w.-]+|\b[A-Z]:\\\w+")


@each_notebook
def test_a_notebook_is_stored_with_clean_outputs(path):
    """`make notebooks` refreshes them."""
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not any("execution" in cell.metadata for cell in cells)  # timestamps
    outputs = [output for cell in cells for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"]
    texts = [cell.source for cell in cells] + [output.get("text", "") for output in outputs]
    texts += [text for output in outputs for kind, text in output.get("data", {}).items() if kind.startswith("text/")]
    assert not ABSOLUTE_PATH.findall("\n".join(texts))


def execute(notebook, folder):
    return NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()


@pytest.mark.long
@each_notebook
def test_a_notebook_runs_and_plots(path, tmp_path):
    outputs = [out for cell in execute(nbformat.read(path, 4), tmp_path).cells for out in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.long
def test_an_error_on_a_rank_quotes_the_cell(tmp_path):
    cells = [
        'import fzero as fz\nmesh = fz.Mesh(data=2, device="cpu")',
        'def f():\n    return 1 / fz.axis_index("data")',
        "try: fz.shard_map(f, mesh, in_specs=(), out_specs=fz.P())()\nexcept fz.RankError as error: print(error)",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    assert 'return 1 / fz.axis_index("data")' in execute(notebook, tmp_path).cells[-1].outputs[0].text


def outputs_of(cells, folder):
    """The text that each cell shows."""
    notebook = execute(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells]), folder)
    return ["".join(out.get("text") or out["data"]["text/plain"] for out in cell.outputs) for cell in notebook.cells]


@pytest.mark.long
def test_cells_are_redefined_and_ranks_speak_in_the_cell(tmp_path):
    setup = """
import warnings, torch, fzero as fz
mesh, SCALE = fz.Mesh(data=2, device="cpu"), 1
class Shift:
    def __call__(self, x): return x + 1
def inner(w): return w.sum()
def loss_fn(w, x): return Shift()(inner(w) * SCALE)
trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh)
state = trainer.init(torch.ones(2))
def loss(): return trainer.step(state, torch.ones(2))[1].loss
loss()"""
    talking = """
def inner(w):
    print("hello"), print("from", fz.axis_index("data")), warnings.warn("careful")
    return w.sum()
_ = loss(), loss()"""
    cells = [setup, "SCALE = 10\nloss()", "def inner(w): return w.mean()\nloss()"]
    cells += ["class Shift:\n    def __call__(self, x): return x + 5\nloss()", talking]
    *losses, said = outputs_of(cells, tmp_path)
    assert losses == ["3.0", "21.0", "11.0", "15.0"]
    assert [said.count(text) for text in ("hello\n", "[rank 1] from 1", "UserWarning: careful")] == [2, 2, 1]


@pytest.mark.long
def test_running_the_cells_again_leaks_nothing_and_loses_nothing(tmp_path):
    make = 'mesh = fz.Mesh(data=2, device="cpu")\nmesh'
    train = "trainer = fz.zero(lambda w, x: w.sum(), fz.optim.sgd(), mesh)\nstate = trainer.init(torch.ones(2))\nstate"
    count = "me = psutil.Process()\nprint(len(me.children(recursive=True)), me.num_fds())"
    cells = [
        "import psutil, torch, fzero as fz",
        make,
        train,
        "trainer",
        count,
        *[make, train, "state.params"] * 3,
        count,
    ]
    *outputs, kept = outputs_of([*cells, make, "fz.unshard(state.params)"], tmp_path)
    assert outputs[4] == outputs[-2] and outputs[4].startswith("3 ")
    assert kept == "tensor([1., 1.])"
