"""What each way to save memory saves and costs, for one Llama: `python benchmarks/savings.py`.

Memory is measured as in plans.py. The options take turns, and each time is a ratio to the first option's in its round.
"""

import functools
import os
import statistics
import tempfile
from typing import Any

import torch
import transformers
from families import Job
from plans import measured_peak
from tables import parser_with, print_table, ratios, seconds

import fzero as fz

VOCABULARY = 32_000


def cases(folder: str) -> dict[str, dict[str, Any]]:
    """Each has the options of `fz.zero`, and says whether the loss is `chunked`."""
    small = {"donate": True, "chunked": True, "remat": True}
    return {
        "Stage 3": {},
        "`stage=1`": {"stage": 1},
        "`donate=True`": {"donate": True},
        "`microbatches=4`": {"microbatches": 4},
        "`remat=True`": {"remat": True},
        "`fz.causal_lm_loss`": {"chunked": True},
        "That, `remat` and `donate`": small,
        "Those, and offload to a folder": small | {"offload": fz.Offload(folder, folder)},
    }


def main() -> None:
    given = parser_with(__doc__, ranks=2, layers=8, width=256, rows=4, tokens=512, rounds=3).parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    sizes = {"hidden_size": given.width, "intermediate_size": 4 * given.width, "num_hidden_layers": given.layers}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=4, use_cache=False, **sizes)
    params, apply = fz.functional(transformers.LlamaForCausalLM(config))
    batch = torch.randint(VOCABULARY, (given.rows * given.ranks, given.tokens))
    losses = {True: fz.causal_lm_loss(apply), False: lambda params, ids: apply(params, ids, labels=ids).loss}

    with tempfile.TemporaryDirectory() as folder, fz.Mesh(data=given.ranks) as mesh:
        trainers, peaks = {}, {}
        for name, options in cases(folder).items():
            job = Job(losses[options.get("chunked", False)], params, batch)
            options = {key: value for key, value in options.items() if key != "chunked"}
            peaks[name] = measured_peak(mesh, job, options)
            trainers[name] = fz.zero(job.loss_fn, fz.optim.adamw(), mesh, **options)
        states = {name: trainer.step(trainer.init(params), batch)[0] for name, trainer in trainers.items()}

        def step(name: str) -> None:
            states[name] = trainers[name].step(states[name], batch)[0]

        rounds = [{name: seconds(functools.partial(step, name)) for name in trainers} for _ in range(given.rounds)]

    first, rows = next(iter(peaks)), []
    for name, peak in peaks.items():
        time = statistics.median(ratios([each[name] for each in rounds], [each[first] for each in rounds]))
        rows.append([name, f"{peak / 2**20:,.0f}", f"{peak / peaks[first]:.2f}", f"{time:.2f}"])
    print_table(["With", "Peak MiB a rank", "Peak / first", "Time / first"], rows)


if __name__ == "__main__":
    main()
