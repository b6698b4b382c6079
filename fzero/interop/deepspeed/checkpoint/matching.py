"""Which stored tensor or number each leaf of `like` stands for."""

import difflib
from typing import Any, NamedTuple

import torch

from fzero import tree as trees
from fzero.checkpoint.renames import stored_paths
from fzero.errors import CheckpointError, UsageError
from fzero.interop.deepspeed.checkpoint.contents import ZeroCheckpoint
from fzero.interop.deepspeed.checkpoint.folder import unsupported
from fzero.interop.deepspeed.checkpoint.pickles import PartitionedTensor
from fzero.sharding.sharded import Mark, describe
from fzero.sharding.specs import is_array
from fzero.training.precision import at_least_fp32
from fzero.training.state import State
from fzero.tree import Path, Tree

_PROBLEMS_SHOWN = 20


class Wanted:
    """Stands for a tensor until it is read.

    `spread` says where it is stored, and without one it is zeros. Without a `like` it is read as a full tensor.
    """

    def __init__(self, spread: PartitionedTensor | None, like: Any, dtype: torch.dtype, mark: Mark = Mark.NONE) -> None:
        self.spread, self.like, self.dtype, self.mark = spread, like, dtype, mark


def matched(like: Tree, contents: ZeroCheckpoint) -> Tree:
    """`like`, with the stored numbers and a `Wanted` for each tensor. Tied leaves share one."""
    matcher = _Matcher(contents, [], {}, stored_paths([*contents.weights, *contents.ties]))
    result = matcher.state(like) if isinstance(like, State) else matcher.params(like)
    if problems := matcher.problems:
        more = [f"and {len(problems) - _PROBLEMS_SHOWN} more"] if len(problems) > _PROBLEMS_SHOWN else []
        lines = "".join(f"\n  {problem}" for problem in [*problems[:_PROBLEMS_SHOWN], *more])
        raise CheckpointError(
            f"like does not match {contents.folder}:{lines}\nMake like from the run's model and kind of optimizer. "
            "Put None in its params for what is not stored, such as frozen weights, or pass only params."
        )
    return result


class _Matcher(NamedTuple):
    """Pairs the leaves of `like` with what is stored, and collects each mismatch in `problems`."""

    contents: ZeroCheckpoint
    problems: list[str]
    seen: dict[int, tuple[str, Wanted]]  # by the id of a leaf of `like`, at its first name
    paths: dict[str, str]  # DeepSpeed keeps masters and moments by attribute path, and 16-bit copies by name

    def _stored_name(self, name: str) -> str:
        path = self.paths.get(name, name)
        return self.contents.ties.get(path, path)

    def state(self, like: State) -> State:
        contents, params = self.contents, self.params(like.params)
        flat = trees.flatten(params)
        names = {path: self._stored_name(name) for path, name in zip(flat.paths, flat.names, strict=True)}
        if like.opt_state is None or like.opt_state is Ellipsis:
            opt_state = like.opt_state and self._all_moments()
        else:  # to go on without some of what was trained is another run
            left_out = {name for name, mark in contents.marks.items() if mark.trains} - set(names.values())
            self.problems.extend(f"{name}: trained in the checkpoint, but not in like" for name in sorted(left_out))
            opt_state = self._opt_state(like.opt_state, names)
        scale: Any = like.loss_scale
        if scale is not None and contents.loss_scale is not None:
            scale = contents.loss_scale
        return State(params, opt_state, contents.step, None if scale is Ellipsis else scale)

    def params(self, like: Tree) -> Tree:
        contents = self.contents
        if like is Ellipsis:
            return {name: _plain(spread, contents.marks[name]) for name, spread in contents.weights.items()}
        flat = trees.flatten(like)
        if not any(map(is_array, flat.leaves)):
            raise UsageError(
                f"like must be a state or params, not {type(like).__name__} with no tensor in it. "
                "For a module, use fz.functional(module)."
            )
        return flat.rebuild(
            self._weight(name, leaf) if is_array(leaf) else leaf
            for name, leaf in zip(flat.names, flat.leaves, strict=True)
        )

    def _weight(self, name: str, like: Any) -> Wanted:
        stored = self._stored_name(name)
        if stored in self.contents.weights:
            return self._fitted(name, like, self.contents.weights[stored], self.contents.marks[stored])
        known = [*self.contents.weights, *self.contents.ties] if len(self.problems) < _PROBLEMS_SHOWN else []
        # A wrapper around the module, in one of the two runs, lengthens every name.
        close = [other for other in known if other.endswith(f".{name}") or name.endswith(f".{other}")]
        close = close or difflib.get_close_matches(name, known, 1, cutoff=0.9)
        self.problems.append(f"{name}: not in the checkpoint" + (f", which has {close[0]}" if close else ""))
        return Wanted(None, like, like.dtype)

    def _fitted(self, name: str, like: Any, spread: PartitionedTensor | None, mark: Mark = Mark.NONE) -> Wanted:
        """The `Wanted` for a leaf. It notes a problem if the stored shape, dtype or tie does not fit."""
        first, wanted = self.seen.setdefault(id(like), (name, Wanted(spread, like, like.dtype, mark)))
        if wanted.spread != spread:
            self.problems.append(f"{name}: tied to {first}, but not in the checkpoint")
        elif spread is not None:
            casts = like.dtype == spread.dtype or (like.dtype.is_floating_point and spread.dtype.is_floating_point)
            if not casts or tuple(like.shape) != spread.shape:
                self.problems.append(f"{name}: {describe(like)}, but the checkpoint has {describe(spread)}")
        return wanted

    def _opt_state(self, like: Tree, names: dict[Path, str]) -> Tree:
        """The optimizer's state `like`, with the stored counts and a `Wanted` for each moment.

        A moment's path has three parts: the path of its record, such as an `AdamState`, a field of that record, and
        its weight's path.
        """
        contents, flat = self.contents, trees.flatten(like)
        self._require_elementwise()
        fields = {"mu": "exp_avg", "nu": "exp_avg_sq", "trace": "momentum_buffer"}
        if contents.moments.keys() == {"exp_avg"}:  # Lion's
            fields["trace"] = fields.pop("mu")
        fields = {moment: moment for moment in contents.moments} | fields
        adams = {path[:depth] for path in flat.paths for depth, key in enumerate(path) if key == "nu"}
        leaves: list[Any] = []
        taken: set[str] = set()
        lacking: dict[str, None] = {}  # an ordered set of problems
        for path, leaf in zip(flat.paths, flat.leaves, strict=True):
            depth = next((d for d in range(len(path)) if path[d] in fields and path[d + 1 :] in names), None)
            name = trees.dotted(("opt_state", *path))
            if path[-1:] == ("count",) and isinstance(leaf, int):
                leaves.append(contents.optimizer_step if path[:-1] in adams else contents.step)
            elif depth is None or not is_array(leaf):
                record = next((path[:d] for d in range(len(path)) if path[d:] in names), path)
                lacking[f"{trees.dotted(('opt_state', *record))}: DeepSpeed keeps nothing like it"] = None
            else:
                moment = fields[path[depth]]
                taken.add(moment)
                weight_path = path[depth + 1 :]
                spread = contents.moments.get(moment, {}).get(names[weight_path])
                leaves.append(self._fitted(name, leaf, spread))
                if moment in contents.moments and spread is None and names[weight_path] in contents.weights:
                    lacking[f"{trees.dotted(weight_path)}: trains in like, but has no moments stored"] = None
                elif moment not in contents.moments and contents.step:  # the first update makes them, from zeros
                    lacking[f"{trees.dotted(('opt_state', *path[: depth + 1]))}: the checkpoint has no {moment}"] = None
        self.problems.extend(lacking)
        self.problems.extend(
            f"opt_state: has no place for {moment}" for moment in sorted(contents.moments.keys() - taken)
        )
        return None if self.problems else flat.rebuild(leaves)

    def _all_moments(self) -> Tree:
        self._require_elementwise()
        return {key: {name: _plain(x) for name, x in found.items()} for key, found in self.contents.moments.items()}

    def _require_elementwise(self) -> None:
        if self.contents.uses_muon:
            fix = "Pass params as like, for the weights alone."
            raise unsupported(self.contents.folder, "has the momentum of DeepSpeed's Muon", fix)


def _plain(spread: PartitionedTensor, mark: Mark = Mark.NONE) -> Wanted:
    return Wanted(spread, None, at_least_fp32(spread.dtype) if spread.dtype.is_floating_point else spread.dtype, mark)
