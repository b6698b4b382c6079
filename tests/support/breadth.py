"""How much of a sweep or a property runs in `make test`. `make test-long` runs the rest."""

import collections

from hypothesis import settings


def examples(factor):
    """Settings that give a property `factor` times the profile's examples.

    The quick profile gives it 3 to 9. Hypothesis starts with the simplest example, and from 10 examples on it
    spends some on near copies of earlier ones.
    """
    usual = settings().max_examples
    count = round(factor * usual)
    return settings(max_examples=min(max(count, 3), 9) if usual < 10 else count)


def quick_cases(cases, limit=None):
    """Choose a few of `cases` that between them use each value of each parameter, and return their indices.

    A case is a dict of parameters. `stage` need not take each value: the chosen cases take the stages in turn,
    from 3 down. With a `limit`, no more than that many are chosen.
    """
    # By identity, since a parameter may be a tensor or a dict.
    values = [{(name, id(value)) for name, value in case.items() if name != "stage"} for case in cases]
    unused = set().union(*values)
    stages_used = collections.Counter()

    def merit(index):
        stage = cases[index].get("stage", 0)
        return len(values[index] & unused), -stages_used[stage], stage

    chosen = []
    while not chosen or (unused and len(chosen) != limit):
        best = max(range(len(cases)), key=merit)
        chosen.append(best)
        unused -= values[best]
        stages_used[cases[best].get("stage", 0)] += 1
    return chosen
