"""Save and load one state with fzero and with torch.distributed.checkpoint: `python benchmarks/checkpoints.py`.

The state is a GPT's weights and AdamW's two moments, split along dimension 0. The two take turns, both sync their
files to the disk, and each save goes to a new folder. Loads come from the page cache. fzero checks its checksums.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from launching import launched
from tables import parser_with, print_table, ratios, with_quartiles
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import fzero as fz
from fzero.demo.gpt import GPT


def timed(action: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    action()
    dist.barrier()
    return time.perf_counter() - start


def race(arguments: argparse.Namespace) -> None:
    mesh = fz.Mesh(device="cpu")
    torch.manual_seed(0)
    weights = GPT(4096, 128, arguments.width, arguments.layers, heads=8).state_dict()
    plain = {f"{kind}.{name}": torch.randn_like(x) for kind in ("params", "mu", "nu") for name, x in weights.items()}
    ours, their_mesh = fz.shard(plain, fz.P("data"), mesh), init_device_mesh("cpu", (mesh.size,))
    theirs = {
        name: distribute_tensor(x, their_mesh, [Shard(0)], src_data_rank=None).clone() for name, x in plain.items()
    }
    roots = [tempfile.mkdtemp(dir=arguments.folder) if mesh.process_index == 0 else ""]
    dist.broadcast_object_list(roots)
    folder = Path(roots[0])
    engines = {
        "fzero": (lambda: fz.save(folder / "fzero", ours), lambda: fz.load(folder / "fzero", ours)),
        "DCP": (
            lambda: dcp.save(theirs, checkpoint_id=folder / "DCP"),
            lambda: dcp.load(theirs, checkpoint_id=folder / "DCP"),
        ),
    }
    times: dict[str, list[list[float]]] = {name: [] for name in engines}
    for turn in range(1 + arguments.rounds):
        for name in sorted(engines, reverse=bool(turn % 2)):
            times[name].append([timed(action) for action in engines[name]])
            if mesh.process_index == 0:
                shutil.rmtree(folder / name)
    if mesh.process_index == 0:
        folder.rmdir()
        print(f"{sum(x.nbytes for x in plain.values()) / 1e6:.0f} MB in {len(plain)} tensors, on {mesh.size} ranks.")
        rows = []
        for column, action in enumerate(("Save", "Load")):
            own, peer = ([row[column] for row in times[name][1:]] for name in engines)
            medians = [f"{1000 * statistics.median(each):.0f}" for each in (own, peer)]
            rows.append((action, *medians, with_quartiles(ratios(peer, own))))
        print_table(["", "fzero, ms", "DCP, ms", "Speed / DCP (quartiles)"], rows)


def main() -> None:
    parser = parser_with(__doc__, ranks=2, rounds=10, layers=8, width=512)
    parser.add_argument("--folder", help="on the disk to measure; default: the temporary folder")
    arguments = parser.parse_args()
    with launched(arguments.ranks) as ranks:
        ranks.each(race, arguments)


if __name__ == "__main__":
    main()
