"""What `bitwise=True` and `grad_through` cost, and the hashes of the demo's state on several numbers of ranks."""

import functools
import statistics
import subprocess
import sys
from typing import Any

import torch
from tables import Target, parser_with, print_table, print_targets, ratios, seconds, with_quartiles

import fzero as fz
from fzero.demo.__main__ import CONTEXT
from fzero.demo.gpt import GPT, next_token_loss

VOCABULARY, WARM_UP = 256, 2
PARTS = "time", "through", "hashes"


def problem(layers: int, width: int) -> tuple[Any, Any]:
    torch.manual_seed(0)
    params, apply = fz.functional(GPT(VOCABULARY, CONTEXT, width, layers, heads=4))
    return lambda params, batch: next_token_loss(apply(params, batch[:, :-1]), batch[:, 1:]), params


def time_bitwise(mesh: fz.Mesh, given: Any) -> list[Target]:
    """A step with and without `bitwise`, on the same two microbatches a rank."""
    loss_fn, params = problem(given.layers, given.width)
    batch = torch.randint(VOCABULARY, (2 * given.rows * mesh.size, CONTEXT + 1))
    rows, targets = [], []
    for stage in (2, 3):
        options = {"stage": stage, "microbatch_size": given.rows, "clip_norm": 1.0, "donate": True}
        trainers = [fz.zero(loss_fn, fz.optim.adamw(), mesh, bitwise=flag, **options) for flag in (False, True)]
        states = [trainer.init(params) for trainer in trainers]

        def step(index: int, trainers: Any = trainers, states: Any = states) -> None:
            states[index] = trainers[index].step(states[index], batch)[0]

        laps = [[seconds(functools.partial(step, index)) for index in (0, 1)] for _ in range(WARM_UP + given.rounds)]
        plain, bitwise = zip(*laps[WARM_UP:], strict=True)
        sent = []
        for index in (0, 1):
            with fz.trace(mesh) as trace:
                step(index)
            sent.append(trace.bytes_sent)
        relative = ratios(bitwise, plain)
        rows.append(
            [stage, f"{1000 * statistics.median(plain):.0f}", with_quartiles(relative), *(f"{n:,}" for n in sent)]
        )
        targets.append(Target(f"Time at stage {stage}: bitwise / plain", statistics.median(relative), "at most", 1.1))
    print_table(["Stage", "Plain ms", "Bitwise / plain (quartiles)", "Plain bytes", "Bitwise bytes"], rows)
    return targets


def time_through(mesh: fz.Mesh, given: Any) -> list[Target]:
    loss_fn, params = problem(given.layers, given.width)
    batches = torch.randint(VOCABULARY, (given.steps, given.rows * mesh.size, CONTEXT + 1))
    trainer = fz.zero(loss_fn, fz.optim.adamw(), mesh, clip_norm=1.0)
    first = trainer.init(params)

    def train() -> None:
        functools.reduce(lambda state, batch: trainer.step(state, batch)[0], batches, first)

    def differentiate() -> None:
        fz.grad_through(trainer, loss_fn)(first, batches, batches[0])

    trainer.step(first, batches[0])
    training, through = zip(*((seconds(train), seconds(differentiate)) for _ in range(3)), strict=True)
    relative = ratios(through, training)
    row = [given.steps, f"{statistics.median(training):.1f}", with_quartiles(relative)]
    print_table(["Steps", "Training s", "grad_through / training (quartiles)"], [row])
    return [Target("Time: grad_through / training", statistics.median(relative), "at most", 8)]


def hash_of_demo(ranks: int, stage: int, steps: int) -> str:
    options = f"--ranks={ranks}", f"--stage={stage}", f"--steps={steps}", "--bitwise"
    output = subprocess.run([sys.executable, "-m", "fzero.demo", *options], capture_output=True, text=True, check=True)
    return next(line for line in output.stdout.splitlines() if line.startswith("Hash of")).split()[-1]


def main() -> None:
    parser = parser_with(__doc__, layers=4, width=256, rows=4, rounds=15, steps=16, demo_steps=200)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    given, targets = parser.parse_args(), []
    with fz.Mesh(data=2, device="cpu") as mesh:
        targets += time_bitwise(mesh, given) if "time" in given.parts else []
        targets += time_through(mesh, given) if "through" in given.parts else []
    if "hashes" in given.parts:
        settings = (1, 0), (2, 3), (3, 1), (4, 2), (6, 3)
        rows = [(ranks, stage, hash_of_demo(ranks, stage, given.demo_steps)) for ranks, stage in settings]
        print_table(["Ranks", "Stage", "Hash"], rows)
        targets.append(Target("Different hashes", len({row[-1] for row in rows}), "at most", 1))
    print_targets(targets)


if __name__ == "__main__":
    main()
