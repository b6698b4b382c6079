"""The code of the tutorial and of the page on pre-emption, run as a reader would run it."""

import re
import signal

import pytest
import torch
from torch.testing import assert_close

import fzero as fz
from tests.support.meshes import shared_mesh
from tests.support.processes import ROOT, output_of, python

pytestmark = pytest.mark.float32


def code_blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def run(*blocks):
    """Run the blocks in order, as a notebook runs its cells, and return their variables."""
    variables = {"__name__": "__main__"}
    for block in blocks:
        exec(block, variables)
    return variables


def printed_losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"^step (\d+) loss (\S+)", output, re.MULTILINE)}


def stopping_after(steps, script):
    assert "STEPS = 20" in script
    return script.replace("STEPS = 20", f"STEPS = {steps}")


@pytest.fixture
def as_a_reader(tmp_path, monkeypatch):
    """In an empty folder, with `fz.Mesh` giving two ranks that are already running."""
    mesh = shared_mesh(data=2)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fz, "Mesh", lambda **_: mesh)


def test_the_tutorial_trains_as_plain_pytorch_does_and_resumes_exactly(as_a_reader, capsys):
    page = run(*code_blocks("tutorial.md")[:-1])

    assert page["losses"] == pytest.approx(page["plain_losses"], rel=1e-5)
    assert page["losses"][-1] < page["losses"][0] / 2
    assert_close(page["trained_model"].state_dict(), page["plain_model"].state_dict(), rtol=0, atol=1e-4)

    batch = page["get_batch"](1000)
    assert_close(page["score"], (page["plain_model"](batch["x"]).argmax(1) == batch["y"]).float().mean())

    assert (page["stopped"].step, page["resumed"].step) == (10, 20)
    assert_close(fz.unshard(page["resumed"].params), fz.unshard(page["state"].params), rtol=0, atol=0)

    [table] = code_blocks("tutorial.md", "text")
    assert table in capsys.readouterr().out


def test_the_finished_script_goes_on_from_its_last_save(as_a_reader, capsys):
    plain, *_, script = code_blocks("tutorial.md")
    expected = dict(enumerate(run(plain)["plain_losses"]))

    run(stopping_after(7, script))
    assert printed_losses(capsys.readouterr().out) == pytest.approx({i: expected[i] for i in range(7)}, abs=1e-5)
    run(stopping_after(10, script))
    assert printed_losses(capsys.readouterr().out) == pytest.approx({i: expected[i] for i in range(5, 10)}, abs=1e-5)


@pytest.mark.long
def test_the_finished_script_starts_alone_and_resumes_under_torchrun(tmp_path):
    plain, *_, script = code_blocks("tutorial.md")
    losses = []
    for steps, ranks in (10, None), (20, 3):
        (tmp_path / "train.py").write_text(stopping_after(steps, script))
        losses += printed_losses(output_of(python("train.py", ranks=ranks, cwd=tmp_path))).values()
    assert losses == pytest.approx(run(plain)["plain_losses"], abs=1e-5)


def test_the_manuals_rate_falls_on_a_plateau_and_can_be_saved(tmp_path):
    [block] = [block for block in code_blocks("optimizers.md") if "on_plateau" in block]
    names = run("import torch, fzero as fz", block)
    trainer = fz.zero(lambda w, x: w.sum(), names["on_plateau"], shared_mesh(data=2))
    state, rates = trainer.init(torch.zeros(2)), []
    for _ in range(4):
        state, metrics = trainer.step(state, torch.ones(2))
        names["plateau"].step(0.9)
        rates.append(metrics.lr)
    assert rates == pytest.approx([1e-4, 1e-4, 1e-4, 1e-5])
    fz.save(tmp_path, saved := [names["holder"].state_dict(), names["plateau"].state_dict()])
    assert fz.load(tmp_path) == saved


def test_the_manuals_elementwise_optimizer_is_sign_descent():
    [block] = [block for block in code_blocks("optimizers.md") if "signum" in block]
    signum = run("import torch, fzero as fz", block)["signum"]
    trainer = fz.zero(lambda p, x: (p["w"] * p["b"] * x).mean(), signum, shared_mesh(data=2), frozen="b")
    state, _ = trainer.step(trainer.init({"w": torch.zeros(3), "b": torch.tensor([2.0, -3, 0])}), torch.ones(4, 3))
    assert_close(fz.unshard(state.params["w"]), torch.tensor([-0.01, 0.01, 0]))


class SignalledRows(torch.utils.data.Dataset):
    """Raises SIGTERM in this process when it is read for the `at`th time."""

    def __init__(self, rows, at):
        self.rows, self.reads_left = rows, at

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.reads_left -= 1
        if self.reads_left == 0:
            signal.raise_signal(signal.SIGTERM)
        return self.rows[index]


def test_the_preempted_loop_saves_at_sigterm_and_resumes_on_the_same_batches(mesh, tmp_path):
    train = run(code_blocks("preemption.md")[0])["train"]
    trainer = fz.zero(lambda w, x: (w - x).square().mean(), fz.optim.sgd(0.1, momentum=0.9), mesh)
    rows = torch.randn(14, 3)

    def job(dataset, folder):
        return train(trainer, trainer.init(torch.zeros(3)), mesh, dataset, tmp_path / folder, steps=8, batch_size=4)

    _, uninterrupted = job(rows, "uninterrupted")
    stopped_at, _ = job(SignalledRows(rows, at=10), "preempted")
    saved_at = fz.Checkpoints(tmp_path / "preempted").steps
    done, resumed = job(rows, "preempted")
    assert (stopped_at, saved_at, done) == (3, [3], 8)
    assert_close(fz.unshard(resumed.params), fz.unshard(uninterrupted.params), rtol=0, atol=0)
