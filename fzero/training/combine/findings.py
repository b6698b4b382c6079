"""What the checks of one function have found so far. The program keeps it, and sends it along with each call."""

import dataclasses
import enum
from collections.abc import Mapping

from fzero.tree import Path

LOSS: Path = ("value",)  # of a step, as in `Loss`
SEQUENCES: Path = ("sequences",)  # the sizes that the RNNs and the attention layers were given


class Way(enum.Enum):
    """How a value that has no annotation combines over microbatches."""

    BY_ROWS = enum.auto()  # a mean, weighted by rows
    LIKE_THE_LOSS = enum.auto()  # a mean with the loss's weights
    MAX = enum.auto()
    MIN = enum.auto()
    CONCATENATED = enum.auto()  # a list with entries for the rows
    BY_POSITION = enum.auto()  # a list of a fixed length


@dataclasses.dataclass(frozen=True)
class Findings:
    """How a function's values combine, as far as checks have shown. A question is a digest of what was in doubt."""

    ways: Mapping[Path, Way] = dataclasses.field(default_factory=dict)
    asked: Mapping[int, int] = dataclasses.field(default_factory=dict)  # how often each open question has come up
    settled: frozenset[int] = frozenset()
    tries_labels: bool = True  # whether a step first tries to weigh by labels; a wrong guess costs only time
    holds_gradients: bool = False  # whether a bitwise step must hold each until its backward pass has ended
    refuses: bool = True  # `assert_equivalent` would rather measure the error

    def asking(self, question: int) -> tuple["Findings", bool]:
        """Note that a question has come up, and say whether to check it now.

        A check that was inconclusive, as on a count of zero, is repeated at the 2nd time, the 10th, the 100th....
        """
        if question in self.settled:
            return self, False
        times = self.asked.get(question, 0) + 1
        is_due = times == 2 or str(times).rstrip("0") == "1"  # a power of 10
        return dataclasses.replace(self, asked={**self.asked, question: times}), is_due

    def settling(self, question: int) -> "Findings":
        """Note that a question has been answered, and needs no more checks."""
        return dataclasses.replace(self, settled=self.settled | {question})


class Memory:
    """Holds the findings of a trainer or a transform between its calls."""

    def __init__(self) -> None:
        self.findings = Findings()
