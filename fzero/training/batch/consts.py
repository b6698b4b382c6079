"""Refusing a const that belongs in the batch, as `y` does in `trainer.step(state, x, y)`.

A const is not split. Against a microbatch of several rows, such a const raises a shape error. Against one row it
broadcasts, and the result is wrong. Its shape proves nothing, since class weights may be as long as the batch. So the
function is tried on copies of one row: it is refused if a few copies clash with the batch's size, and that many run.
"""

import re
from numbers import Number
from typing import Any

from fzero import tree as trees
from fzero.errors import UsageError
from fzero.runtime.backend.collective_check import digest
from fzero.training.batch.microbatch import Microbatch
from fzero.training.batch.split import BatchInfo, GlobalBatch, Shape
from fzero.training.combine.findings import Findings
from fzero.training.combine.rerun import Rerun
from fzero.training.context import StepInputs

_CONST_WITH_ROWS = (
    "The function pairs the batch's {rows} rows with an argument after the batch, but such arguments are never split, "
    "so each row would be broadcast against all of it. That size occurs in {names}. Put what has an entry for each "
    "example in the batch: pass (x, y) as one argument, as in trainer.step(state, (x, y)). "
    "If each row is meant to meet all of it, give the rows their own dimension, as in x[:, None]."
)


def with_const_shapes(inputs: StepInputs, *, row_by_row: bool = False) -> StepInputs:
    """The same call, in which a rank that runs a single row tells the others the shapes of its consts.

    They go with the call's first barrier, so that `check_consts` needs none to learn that it has nothing to do.
    With `row_by_row`, the function sees single rows whatever the size of a microbatch.
    """
    local_batch = inputs.local_batch
    if not inputs.consts or not any(x.rows == 1 or (row_by_row and x.rows) for x in local_batch.microbatches):
        return inputs
    info = local_batch.info._replace(const_shapes=tuple(shape for _, shape in _named_shapes(inputs.consts)))
    return inputs._replace(local_batch=local_batch._replace(info=info))


def check_consts(inputs: StepInputs, findings: Findings, *, has_collectives: bool, grad_enabled: bool) -> Findings:
    """Raise if a const has an entry for each row, and otherwise return the findings with that question settled.

    All ranks call it after the function has run, with the `inputs` from `with_const_shapes`.
    """
    batch = inputs.rank.call_state(GlobalBatch)
    suspects = [_suspects(info, batch.rows) for info in batch.infos]
    # A rank cannot run a function that has collectives on rows of its own choice.
    if not any(suspects) or has_collectives:
        return findings
    question = digest(("consts", sorted({(rows, *places) for each in suspects for rows, places in each.items()})))
    if question in findings.settled:
        return findings

    rerun = Rerun(inputs._replace(tangents={}), "a check of the consts", _observe_nothing, grad_enabled=grad_enabled)
    own = _suspects(inputs.local_batch.info, batch.rows)
    complaints = rerun.on_all_ranks(lambda: _complaint(rerun, inputs, own))
    if any(complaints):
        raise UsageError(next(filter(None, complaints)))
    return findings.settling(question)


def _suspects(info: BatchInfo, global_rows: int) -> dict[int, list[int]]:
    """For the rows of a process's batch and of the global one, the places of the consts that have such a dimension."""
    if not info.const_shapes:
        return {}
    sizes = sorted({info.rows, global_rows} - {1})
    places = {rows: [place for place, shape in enumerate(info.const_shapes) if rows in shape] for rows in sizes}
    return {rows: found for rows, found in places.items() if found}


def _complaint(rerun: Rerun, inputs: StepInputs, suspects: dict[int, list[int]]) -> str | None:
    """What is wrong, if the function needs as many rows as one of this rank's `suspects` has."""
    if not suspects:
        return None
    microbatch = next(microbatch for microbatch in inputs.local_batch.microbatches if microbatch.rows)
    few = min({2, 3, 4} - suspects.keys())
    error = rerun.error_on(_copies(microbatch, few))
    # An error of broadcasting gives both sizes. Any other spares a function that is made for one row the large run.
    sizes_in_error = set(map(int, re.findall(r"\d+", error or "")))
    shapes = _named_shapes(inputs.consts)
    for rows, places in suspects.items():
        if {few, rows} <= sizes_in_error:
            names = ", ".join(f"{name} of shape {shape}" for name, shape in (shapes[place] for place in places))
            complaint = _CONST_WITH_ROWS.format(rows=rows, names=names)
            try:
                if rerun.error_on(_copies(microbatch, rows)) is None:
                    return complaint
            except Exception as fatal:  # such as running out of memory
                fatal.add_note(f"This run was to confirm a likely mistake. {complaint}")
                raise
    return None


def _copies(microbatch: Microbatch, count: int) -> Microbatch:
    return microbatch.only([0] * count)


def _named_shapes(consts: tuple[Any, ...]) -> list[tuple[str, Shape]]:
    """The name and the shape of each tensor, array and list of numbers among the consts."""
    flat = trees.flatten({"consts": dict(enumerate(consts))}, _is_numbers)
    shapes = [(len(leaf),) if _is_numbers(leaf) else getattr(leaf, "shape", None) for leaf in flat.leaves]
    return [(name, tuple(shape)) for name, shape in zip(flat.names, shapes, strict=True) if isinstance(shape, tuple)]


def _is_numbers(node: Any) -> bool:
    return type(node) in (list, tuple) and len(node) > 0 and all(isinstance(item, Number) for item in node)


def _observe_nothing(*seen: Any) -> None:
    return None
