"""The time and memory of each transform against a gradient's, the cost of a trace, and the time of a plan."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
from tables import Target, parser_with, print_table, print_targets, ratios, seconds, with_quartiles

import fzero as fz
from fzero.demo.gpt import GPT, next_token_loss

VOCABULARY, WARM_UP = 256, 1


def calls_on(mesh: fz.Mesh, layers: int, width: int, tokens: int) -> dict[str, Callable[[], Any]]:
    params, apply = fz.functional(GPT(VOCABULARY, tokens // 2, width, layers, heads=8), mesh)
    vector, batch = fz.randn_like(params, 0), torch.randint(VOCABULARY, (2 * mesh.size, tokens // 2))

    def loss_fn(params: Any, batch: torch.Tensor) -> torch.Tensor:
        return next_token_loss(apply(params, batch), batch)

    def traced() -> None:
        with fz.trace(mesh):
            fz.value_and_grad(loss_fn)(params, batch)

    return {
        "value_and_grad": lambda: fz.value_and_grad(loss_fn)(params, batch),
        "jvp": lambda: fz.jvp(loss_fn)(params, vector, batch),
        "hvp": lambda: fz.hvp(loss_fn)(params, vector, batch),
        "per_example_grads": lambda: fz.per_example_grads(loss_fn)(params, batch),
        "value_and_grad, traced": traced,
    }


def footprint(mesh: fz.Mesh, call: Callable[[], Any]) -> tuple[float, float]:
    """MB sent, and the most MB gathered."""
    with fz.trace(mesh) as trace:
        call()
    return trace.bytes_sent / 1e6, trace.peak_gathered_bytes / 1e6


def main() -> None:
    options = parser_with(__doc__, layers=8, width=512, tokens=128, rounds=7).parse_args()
    with torch.device("meta"):
        large, _ = fz.functional(GPT(128_000, 8192, 8192, 84, heads=64))
    planning = seconds(lambda: fz.plan(large, fz.optim.adamw(), ranks=1024, precision="bf16"))

    with fz.Mesh(data=2, device="cpu") as mesh:
        calls = calls_on(mesh, options.layers, options.width, options.tokens)
        rounds = [{name: seconds(call) for name, call in calls.items()} for _ in range(WARM_UP + options.rounds)]
        laps = {name: [each[name] for each in rounds[WARM_UP:]] for name in calls}
        sizes = {name: footprint(mesh, call) for name, call in calls.items() if "traced" not in name}
    relative = {name: ratios(times, laps["value_and_grad"]) for name, times in laps.items()}
    print_table(
        ["Call", "ms", "Time / gradient (quartiles)", "MB sent", "Most MB gathered"],
        [
            [name, f"{1000 * statistics.median(laps[name]):.0f}", with_quartiles(relative[name])]
            + ([f"{size:.0f}" for size in sizes[name]] if name in sizes else ["", ""])
            for name in calls
        ],
    )
    print_targets(
        [
            Target("Time: hvp / gradient", statistics.median(relative["hvp"]), "at most", 7),
            Target("Seconds to plan 70B parameters on 1,024 ranks", planning, "at most", 1),
        ]
    )


if __name__ == "__main__":
    main()
