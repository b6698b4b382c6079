"""Local workers' prints and warnings reach the program, once if all ranks say the same."""

import logging
import os
import sys
import time
import warnings

import pytest
import torch

import fzero as fz
from tests.support.meshes import each_rank


def test_prints_are_merged_and_each_rank_keeps_its_order(mesh, capsys):
    def talk(rank):
        print("start", torch.eye(2, dtype=int))
        if rank.index:
            print("not first")
        print("I am", rank.index)
        for _ in range(2):
            print("again")
        print("error", file=sys.stderr)
        logging.getLogger("a test").warning("logged")
        print("no newline", end="")

    each_rank(mesh, talk)
    own = "[rank 0] I am 0\n[ranks 1-2] not first\n[rank 1] I am 1\n[rank 2] I am 2\n"
    assert capsys.readouterr() == (f"start {torch.eye(2, dtype=int)}\n{own}again\nagain\nno newline", "error\nlogged\n")


@pytest.mark.long
def test_a_print_arrives_while_the_call_runs(mesh, monkeypatch, tmp_path):
    def talk(rank):
        if rank.index == 1:
            print("stuck here")
            deadline = time.monotonic() + 30
            while not (tmp_path / "out").read_text() and time.monotonic() < deadline:
                time.sleep(0.05)
        return (tmp_path / "out").read_text()

    with open(tmp_path / "out", "w") as file:
        monkeypatch.setattr(sys, "stdout", file)
        assert each_rank(mesh, talk)[1] == "[rank 1] stuck here\n"


def test_prints_survive_an_error_and_a_crash(capsys):
    with fz.Mesh(data=2, device="cpu") as mesh:
        with pytest.raises(fz.RankError):
            each_rank(mesh, lambda rank: print("before the error") or 1 / 0)
        with pytest.raises(fz.MeshError):
            each_rank(mesh, lambda rank: rank.index and (print("last words") or os._exit(3)))
    assert capsys.readouterr().out == "before the error\n[rank 1] last words\n"


def test_much_text_does_not_block(mesh, capsys):
    each_rank(mesh, lambda rank: [print(rank.index, line, "x" * 200) for line in range(3000)] and None)
    assert len(capsys.readouterr().out.splitlines()) == 9000


class Mine(UserWarning):
    pass


def warn(rank):
    warnings.warn("everywhere", Mine, stacklevel=1)
    if rank.index == 2:
        warnings.warn("only here", RuntimeWarning, stacklevel=1)


def test_warnings_keep_their_category_and_line_and_obey_the_programs_filters(mesh):
    for action, times in (("always", 2), ("default", 1), ("ignore", 0)):
        with warnings.catch_warnings(record=True, action=action) as caught:
            each_rank(mesh, warn), each_rank(mesh, warn)
        line = warn.__code__.co_firstlineno
        expected = [
            ("everywhere", Mine, __file__, line + 1),
            ("only here [rank 2]", RuntimeWarning, __file__, line + 3),
        ]
        assert [(str(x.message), x.category, x.filename, x.lineno) for x in caught] == expected * times


def test_a_warning_that_is_an_error_leaves_a_donated_state_whole(mesh):
    trainer = fz.zero(
        lambda w, x: warn(fz.runtime.rank.running_rank("a test")) or w.sum(), fz.optim.sgd(), mesh, donate=True
    )
    state = trainer.init(torch.ones(3))
    with warnings.catch_warnings(action="error"):
        with pytest.raises(fz.RankError, match="Mine: everywhere"):
            trainer.step(state, torch.ones(3))
        warnings.filterwarnings("ignore", category=UserWarning)
        warnings.filterwarnings("ignore", "only")
        assert trainer.step(state, torch.ones(3))[0].step == 1


def test_a_warning_with_its_own_constructor_arrives_as_its_base(mesh):
    class Coded(Mine):
        def __init__(self, code, text):
            super().__init__(f"{code}: {text}")

    with pytest.warns(Mine, match="7: odd"):
        each_rank(
            mesh, lambda rank: sys.stdout.reconfigure(errors="replace") or warnings.warn(Coded(7, "odd"), stacklevel=1)
        )
