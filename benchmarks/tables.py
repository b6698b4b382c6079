"""What the benchmarks share in reading options, timing and printing results."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple


def parser_with(description: str | None, **defaults: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    return parser


def print_table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("\n| " + " | ".join(head) + " |\n|---" + "|--:" * (len(head) - 1) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    """Round by round, so that a slow minute of the machine cancels."""
    return [a / b for a, b in zip(above, below, strict=True)]


def with_quartiles(values: Sequence[float]) -> str:
    low, middle, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


class Target(NamedTuple):
    name: str
    figure: float
    side: Literal["at least", "at most"]
    bound: float

    @property
    def is_met(self) -> bool:
        return self.figure >= self.bound if self.side == "at least" else self.figure <= self.bound


def print_targets(targets: Iterable[Target]) -> None:
    rows = [(x.name, f"{x.figure:.2f}", f"{x.side} {x.bound:g}", "met" if x.is_met else "**missed**") for x in targets]
    print_table(["Ratio", "Measured", "Target", ""], rows)
