"""A step that is run in parts, each by an instance of its own, and put together again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fzero.optim.torch_optim.instance import Member, Outcome, SharedState, fingerprint


class PartOutcome(NamedTuple):
    """An outcome, with fingerprints of its shared state. Those stay comparable once its tensors are sharded."""

    outcome: Outcome
    groups: list[int]
    rest: int

    @classmethod
    def of(cls, outcome: Outcome) -> "PartOutcome":
        groups, *rest = outcome.shared
        return cls(outcome, list(map(fingerprint, groups)), fingerprint(rest))


def joined(members: Sequence[Member], parts: Sequence[tuple[Sequence[int], PartOutcome]]) -> Outcome | None:
    """The outcome for all members, from parts that each come with their members' indices.

    None if the parts disagree on what they share. That state then depends on the parameters, and so couples them.
    """
    found = {index: (part, place) for indices, part in parts for place, index in enumerate(indices)}
    group_of_kind: dict[Any, int] = {}
    places: dict[int, int] = {}  # of each distinct group, by its fingerprint
    updates, states, groups = [], [], list[dict[str, Any]]()
    for index, member in enumerate(members):
        part, place = found[index]
        state = part.outcome.states[place]
        group = part.groups[state.group]
        kind = member.state.group, member.lr_scale, member.decays, state.group  # equal within a parameter group
        if group_of_kind.setdefault(kind, group) != group or part.rest != found[0][0].rest:
            return None
        if group not in places:
            places[group] = len(groups)
            groups.append(part.outcome.shared.groups[state.group])
        updates.append(part.outcome.updates[place])
        states.append(state._replace(group=places[group]))
    return Outcome(updates, states, SharedState(groups, *found[0][0].outcome.shared[1:]))
