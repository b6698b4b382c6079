"""Which gathered leaves stay after use, and which are gathered along with their neighbours."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Mapping

from torch import Tensor

# A collective for each small leaf costs little until there are hundreds. They then travel in runs of neighbours.
SMALL_BYTES = 16 * 1024
MANY_LEAVES = 256
SHORTEST_RUN, LONGEST_RUN = 16, 64
RUNS_KEPT = 4  # a loss may go through several lists at once, such as weights and biases


class WeightCache:
    """Gathered weights: the latest gather, which is often needed again at once, and `budget` bytes of earlier ones."""

    pairs_tangents = False  # whether a leaf at p and its tangent at ~p come and go together

    def __init__(self, budget: float, sizes: Mapping[int, int]) -> None:
        """`sizes` has the bytes of each leaf that may be gathered, in the order in which they were written."""
        self._budget, self._sizes, self._held = budget, dict(sizes), 0
        self._full_tensors: OrderedDict[int, Tensor] = OrderedDict()  # the least recently used first
        self._together: dict[int, Collection[int]] = {}
        self._claims: dict[int, int] = {}
        self._runs = {position: run for run in small_runs(sizes) for position in run}
        self._recent_runs: deque[Collection[int]] = deque(maxlen=RUNS_KEPT)

    def __contains__(self, position: int) -> bool:
        return position in self._full_tensors

    def add_layer(self, position: int, size: int) -> None:
        """Let one layer of a stacked leaf be gathered by itself."""
        self._sizes[position] = size

    def take(self, position: int) -> Tensor:
        self._full_tensors.move_to_end(position)
        return self._full_tensors[position]

    def keep_together(self, positions: Collection[int]) -> None:
        """From now on, gather all of these when one is needed."""
        self._together.update(dict.fromkeys(positions, positions))

    def claim(self, position: int) -> None:
        """Note that backward will need this leaf once more."""
        self._claims[position] = self._claims.get(position, 0) + 1

    def settle_claim(self, position: int) -> None:
        """Note one use by backward. After the last, the leaf is freed unless the budget has room for it.

        So a unit's gradients take the place of its weights.
        """
        self._claims[position] -= 1
        if not self._claims[position] and self._held > self._budget and position in self._full_tensors:
            self._free(position)

    def make_room(self, positions: Iterable[int]) -> set[int]:
        """Free what the budget has no room for, and return the leaves to gather so as to have `positions`."""
        wanted = self._with_companions(positions)
        spared = wanted.union(*self._recent_runs)
        if self.pairs_tangents:
            wanted |= self._tangents_of(wanted)
            spared |= self._tangents_of(spared)

        excess = self._held - sum(self._sizes[p] for p in spared if p in self._full_tensors) - self._budget
        leaving = []
        for position in self._full_tensors:
            if excess <= 0:
                break
            if position not in spared:
                leaving.append(position)
                excess -= self._sizes[position]
        for position in leaving:
            self._free(position)
        return {position for position in wanted if position in self._sizes and position not in self._full_tensors}

    def _with_companions(self, positions: Iterable[int]) -> set[int]:
        """These leaves, with those that are kept together with them, and the runs of the small ones."""
        if self.pairs_tangents:
            positions = {max(position, ~position) for position in positions}
        wanted = {other for position in positions for other in self._together.get(position, [position])}
        runs = [self._runs[p] for p in sorted(wanted) if p in self._runs and p not in self._full_tensors]
        for run in dict.fromkeys(runs):
            self._recent_runs.append(run)
            wanted.update(run)
        return wanted

    def _tangents_of(self, positions: set[int]) -> set[int]:
        return {~position for position in positions if ~position in self._sizes}

    def _free(self, position: int) -> None:
        del self._full_tensors[position]
        self._held -= self._sizes[position]

    def put(self, position: int, full: Tensor) -> None:
        self._full_tensors[position] = full
        self._held += self._sizes[position]

    def clear(self) -> None:
        self._full_tensors.clear()
        self._held = 0


def small_runs(sizes: Mapping[int, int]) -> list[tuple[int, ...]]:
    """Runs of consecutive small leaves, or none if there are few. A layer's own bias or norm is in no run."""
    if len(sizes) <= MANY_LEAVES:
        return []
    stretches = [tuple(keys) for small, keys in itertools.groupby(sizes, lambda p: sizes[p] <= SMALL_BYTES) if small]
    long = [stretch for stretch in stretches if len(stretch) >= SHORTEST_RUN]
    runs = [stretch[start : start + LONGEST_RUN] for stretch in long for start in range(0, len(stretch), LONGEST_RUN)]
    return runs if sum(map(len, runs)) > MANY_LEAVES else []
