"""Write reference.md from the docstrings of the public names. `make reference` runs this."""

import ast
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fzero as fz
from fzero.checkpoint.save import Saving
from fzero.debug.trace import Trace
from fzero.interop.deepspeed.arguments import ZeroArguments
from fzero.loop.autotune import Options
from fzero.nn.functional import Apply
from fzero.runtime.backend.recorder import Event
from fzero.runtime.memory_stats import MemoryStats
from fzero.training.planning.plan import Plan
from fzero.training.trainer import Trainer
from fzero.transforms.through.unrolling import Through

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """# Reference

`make reference` writes this page from the docstrings, and `make test` runs their examples. In those, `mesh` is
`fz.Mesh(data=2)`, `folder` is an empty directory, and `on_two_ranks(f, x)` runs `f` on the two halves of `x` under
`fz.shard_map` and concatenates the results. `deepspeed_folder` has a checkpoint that DeepSpeed wrote."""


def page() -> str:
    sections = {
        prefix: {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
        for prefix, module in [
            ("fz", fz),
            ("fz.optim", fz.optim),
            ("fz.testing", fz.testing),
            ("fz.testing.strategies", fz.testing.strategies),
        ]
    }
    returned = Apply, Event, MemoryStats, Options, Plan, Saving, Through, Trace, Trainer, ZeroArguments

    sections["Returned objects"] = {cls.__name__: cls for cls in returned}
    blocks = [INTRODUCTION]
    for title, entries in sections.items():
        named = {name: value for name, value in entries.items() if not inspect.ismodule(value)}
        links = (f"[{name.rpartition('.')[2]}](#{name.replace('.', '').lower()})" for name in named)
        blocks += [f"## {title}", ", ".join(links)]
        for name, value in named.items():
            blocks += [f"### {name}", *entry(name, value), *(members(name, value) if inspect.isclass(value) else ())]
    return "\n\n".join(blocks) + "\n"


def entry(name: str, value: Any) -> Iterator[str]:
    is_made_by_hand = name.startswith("fz.") and value not in (fz.Sharded, fz.State, fz.Metrics)
    if not inspect.isclass(value) or (is_made_by_hand and not issubclass(value, BaseException)):
        yield f"`{name}{signature(value)}`"
    if not value.__doc__:
        raise ValueError(f"{name} has no docstring.")
    for paragraph in inspect.cleandoc(value.__doc__).split("\n\n"):
        if paragraph.startswith(">>>"):
            yield f"```pycon\n{paragraph}\n```"
        elif paragraph.startswith("Args:"):
            yield re.sub(r"^(\w+): ", r"- `\1`: ", textwrap.dedent(paragraph.partition("\n")[2]), flags=re.MULTILINE)
        else:
            yield paragraph


def signature(value: Any) -> str:
    """Without annotations, which differ between versions of Python and say less than the text."""
    given = inspect.signature(value).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in given if each.name != "self"]))


def members(name: str, cls: type) -> Iterator[str]:
    """Python drops the string below an attribute, so this reads the source."""
    (definition,) = ast.parse(inspect.getsource(cls)).body
    assert isinstance(definition, ast.ClassDef)
    lines = []
    for node, following in itertools.pairwise([*definition.body, ast.Pass()]):
        if isinstance(node, ast.AnnAssign):
            member, call = ast.unparse(node.target), ""
            text = ast.literal_eval(following.value) if isinstance(following, ast.Expr) else ""
        elif isinstance(node, ast.FunctionDef):
            member, text = node.name, ast.get_docstring(node) or ""
            call = signature(method) if callable(method := getattr(cls, member)) else ""
        else:
            continue
        if not member.startswith("_"):
            lines.append(f"- `.{member}{call}` {' '.join(text.partition('>>>')[0].split())}".rstrip())
    if lines:
        yield "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
