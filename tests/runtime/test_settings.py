"""Process-wide settings, random numbers and the user's input reach local workers."""

import builtins
import contextlib
import os
import random
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import pytest
import torch
from torch import backends
from torch.nn.attention import SDPBackend, sdpa_kernel

import fzero as fz
from tests.support.meshes import each_rank, shared_mesh


def one_step(loss_fn, mesh, step=0, **options):
    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, **options)
    return trainer.step(trainer.init(torch.ones(3))._replace(step=step), torch.ones(6))[1]


def test_numpy_and_python_draw_by_seed_step_and_microbatch(mesh):
    uniform, rand = random.random, np.random.rand

    def loss_fn(w, x):
        draws = [np.random.rand(), random.random(), uniform(), rand()]
        return fz.Loss(w.sum(), aux=torch.tensor([draws] * len(x)))

    def states(rank):
        return random.getstate(), np.random.get_state()[1].tolist()

    before = each_rank(mesh, states)
    first, later, reseeded, again = (
        one_step(loss_fn, mesh, step, seed=seed, microbatches=2).aux for step, seed in [(0, 0), (1, 0), (0, 1), (0, 0)]
    )
    assert len(torch.cat([first, later, reseeded]).unique()) == 3 * 6 * 4 and torch.equal(first, again)
    assert each_rank(mesh, states) == before


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected in")
def test_anomaly_mode_finds_the_nan_and_nothing_else(mesh, stage):
    with torch.autograd.detect_anomaly():
        assert one_step(lambda w, x: w.sqrt().sum(), mesh, stage=stage).loss == 3
        with pytest.raises(fz.RankError, match=r"Backward0' returned nan"):
            one_step(lambda w, x: (w * 0).sqrt().sum(), mesh, stage=stage)
    assert each_rank(mesh, lambda rank: torch.is_anomaly_enabled()) == [False] * 3


@contextlib.contextmanager
def assigned(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def called(function, value, usual):
    function(value)
    try:
        yield
    finally:
        function(usual)


def observed(rank=None):
    def attempt(read):
        try:
            return read()
        except RuntimeError:
            return "contradicted"

    matmul, cudnn, mkldnn = backends.cuda.matmul, backends.cudnn, backends.mkldnn
    return [
        [each.fp32_precision for each in (backends, matmul, cudnn, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv)],
        [attempt(torch.get_float32_matmul_precision), attempt(lambda: matmul.allow_tf32)],
        [attempt(lambda: cudnn.allow_tf32), cudnn.benchmark, cudnn.deterministic, mkldnn.enabled],
        [matmul.allow_bf16_reduced_precision_reduction, backends.cuda.flash_sdp_enabled()],
        [(torch.tensor(1e-300) * 1e-10).item() == 0, np.geterr(), os.environ.get("FZERO_TEST_VARIABLE")],
    ]


CHANGES = {
    "matmul precision": lambda: called(torch.set_float32_matmul_precision, "medium", "highest"),
    "older matmul flag": lambda: assigned(backends.cuda.matmul, "allow_tf32", True),
    "older cudnn flag": lambda: assigned(backends.cudnn, "allow_tf32", False),
    "all backends": lambda: assigned(backends, "fp32_precision", "tf32"),
    "matmul": lambda: assigned(backends.cuda.matmul, "fp32_precision", "tf32"),
    "convolutions": lambda: assigned(backends.cudnn.conv, "fp32_precision", "ieee"),
    "mkldnn": lambda: assigned(backends.mkldnn.conv, "fp32_precision", "bf16"),
    "benchmark": lambda: assigned(backends.cudnn, "benchmark", True),
    "reductions": lambda: assigned(backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False),
    "attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "denormals": lambda: called(torch.set_flush_denormal, True, False),
    "numpy errors": lambda: np.errstate(divide="raise"),
    "environment": lambda: mock.patch.dict(os.environ, FZERO_TEST_VARIABLE="1"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_setting_and_its_undoing_reach_the_workers(mesh, change):
    usual = observed()
    with CHANGES[change]():
        assert each_rank(mesh, observed) == [observed()] * 3 != [usual] * 3
    assert each_rank(mesh, observed) == [observed()] * 3


def typing(monkeypatch, *lines, pause=0):
    """As a notebook does, this replaces `input`. It returns the prompts."""
    prompts, lines = [], list(lines)

    def answer(prompt):
        prompts.append(prompt)
        time.sleep(pause)
        if not lines:
            raise EOFError
        return lines.pop(0)

    monkeypatch.setattr(builtins, "input", answer)
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    return prompts


def stopping(w, x):
    scale = 7
    breakpoint()
    return w.sum() * scale


def test_a_breakpoint_serves_each_rank_in_turn(monkeypatch, capsys):
    mesh = shared_mesh(data=2)
    prompts = typing(monkeypatch, "p scale * 6", "continue", "continue")
    assert one_step(stopping, mesh).loss == 21
    assert prompts[0] == prompts[1] and sorted(prompts[1:]) == ["[rank 0] (Pdb) ", "[rank 1] (Pdb) "]
    assert "] 42\n" in capsys.readouterr().out


def test_a_breakpoint_without_input_raises_and_the_mesh_goes_on(monkeypatch):
    mesh = shared_mesh(data=1)
    assert typing(monkeypatch) == []
    with pytest.raises(fz.RankError, match="BdbQuit"):
        one_step(stopping, mesh)
    assert one_step(lambda w, x: w.sum(), mesh).loss == 3


@pytest.mark.long
def test_a_script_waits_at_a_breakpoint_for_longer_than_the_timeout(tmp_path):

    (tmp_path / "train.py").write_text("""
import torch, fzero as fz
def loss_fn(w, x):
    breakpoint()
    return w.sum()
trainer = fz.zero(loss_fn, fz.optim.sgd(), fz.Mesh(data=1, device="cpu", timeout=1))
print("loss", trainer.step(trainer.init(torch.ones(3)), torch.ones(2))[1].loss)
""")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, tmp_path / "train.py"], **pipes) as script:
        assert "train.py" in script.stdout.readline()
        time.sleep(7)
        output = script.communicate("p w.sum().item() * 14\nlist\nnext\ncontinue\n", 120)[0]
    assert "42.0\n(Pdb) " in output and "def loss_fn" in output and "loss 3.0" in output
