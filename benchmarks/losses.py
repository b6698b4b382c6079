"""The time of `fz.linear_cross_entropy` against the plain loss's, forward and backward, in one process."""

import functools
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from tables import Target, parser_with, print_table, print_targets, ratios, with_quartiles
from torch import Tensor

import fzero as fz

WARM_UP = 1


def plain(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), labels)


def seconds_of(loss: Callable[..., Tensor], hidden: Tensor, weight: Tensor, labels: Tensor) -> float:
    """On the CPU it is the processor time of one thread, which other programs disturb least."""
    clock, wait = (time.perf_counter, torch.cuda.synchronize) if hidden.is_cuda else (time.process_time, lambda: None)
    wait()
    start = clock()
    torch.autograd.grad(loss(hidden, weight, labels), [x for x in (hidden, weight) if x.requires_grad])
    wait()
    return clock() - start


def main() -> None:
    parser = parser_with(__doc__, tokens=2048, vocabulary=32_000, rounds=5)
    parser.add_argument("--widths", type=int, nargs="+", default=[256, 1024, 4096])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--frozen", action="store_true", help="give the weight no gradient")
    options = parser.parse_args()
    torch.set_num_threads(1)
    rows, worst = [], 0.0
    for dtype in options.dtypes:
        for width in options.widths:
            normal = functools.partial(torch.randn, dtype=getattr(torch, dtype), device=options.device)
            hidden = normal(options.tokens, width).requires_grad_()
            weight = (normal(options.vocabulary, width) / width**0.5).requires_grad_(not options.frozen)
            labels = torch.randint(options.vocabulary, (options.tokens,), device=options.device)
            rounds = [
                [seconds_of(loss, hidden, weight, labels) for loss in (fz.linear_cross_entropy, plain)]
                for _ in range(WARM_UP + options.rounds)
            ]
            ours, theirs = zip(*rounds[WARM_UP:], strict=True)
            relative = ratios(ours, theirs)
            rows.append([dtype, width, f"{1000 * statistics.median(theirs):,.0f}", with_quartiles(relative)])
            worst = max(worst, statistics.median(relative))
    print_table(["dtype", "Width", "Plain, ms", "Chunked / plain (quartiles)"], rows)
    print_targets([Target("Time: linear_cross_entropy / plain, at worst", worst, "at most", 1.15)])


if __name__ == "__main__":
    main()
