"""How start-up grows with the number of leaves: `python benchmarks/startup.py`.

Each model is timed on 2 local workers, at two sizes that take turns.
"""

import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from tables import Target, parser_with, print_table, print_targets, ratios, seconds, with_quartiles
from torch import nn

import fzero as fz

WIDTH, EXPERTS, FACTOR, MOST_GROWTH = 16, 100, 10, 12

Start = Callable[[], tuple[dict[str, object], object]]


def linear_layers(layers: int, mesh: fz.Mesh, folder: Path) -> Start:
    with torch.device("meta"):
        model = nn.Sequential(*[nn.Linear(WIDTH, WIDTH) for _ in range(layers)])
    return lambda: fz.functional(model, mesh)


def experts(layers: int, mesh: fz.Mesh, folder: Path) -> Start:
    """A layer has a router, and two matrices for each expert."""

    def expert() -> nn.Module:
        return nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.GELU(), nn.Linear(WIDTH, WIDTH, bias=False))

    def layer() -> nn.Module:
        router = nn.Linear(WIDTH, EXPERTS, bias=False)
        return nn.ModuleDict({"router": router, "experts": nn.ModuleList(expert() for _ in range(EXPERTS))})

    with torch.device("meta"):
        model = nn.ModuleList(layer() for _ in range(layers))
    return lambda: fz.functional(model, mesh)


def _pretrained(config: transformers.PreTrainedConfig, mesh: fz.Mesh, folder: Path) -> Start:
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return lambda: fz.from_pretrained(transformers.AutoModelForCausalLM, folder, mesh)


_SIZES = {"vocab_size": 50, "hidden_size": WIDTH, "intermediate_size": WIDTH}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def llama(layers: int, mesh: fz.Mesh, folder: Path) -> Start:
    return _pretrained(transformers.AutoConfig.for_model("llama", num_hidden_layers=layers, **_SIZES), mesh, folder)


def mixtral(layers: int, mesh: fz.Mesh, folder: Path) -> Start:
    """The files have three matrices for each expert, which transformers stacks."""
    config = transformers.AutoConfig.for_model("mixtral", num_hidden_layers=layers, num_local_experts=64, **_SIZES)
    return _pretrained(config, mesh, folder)


def main() -> None:
    given = parser_with(__doc__, layers=32, moe=10, rounds=3).parse_args()
    transformers.logging.disable_progress_bar()
    models = {
        "Meta initialisation, linear layers": (linear_layers, given.layers),
        "Meta initialisation, experts": (experts, given.moe),
        "from_pretrained, Llama": (llama, given.layers),
        "from_pretrained, Mixtral": (mixtral, given.moe),
    }
    rows, targets = [], []
    for name, (prepare, layers) in models.items():
        with fz.Mesh(data=2, device="cpu") as mesh, tempfile.TemporaryDirectory() as folder:
            small, large = (prepare(count, mesh, Path(folder, str(count))) for count in (layers, FACTOR * layers))
            small()  # which imports

            def repeated(start: Start = small) -> None:  # so that both sizes pay their share of garbage collections
                for _ in range(FACTOR):
                    start()

            few, many = zip(*((seconds(repeated) / FACTOR, seconds(large)) for _ in range(given.rounds)), strict=True)
            leaves = len(large()[0])
        growth = ratios(many, few)
        times = [f"{statistics.median(each):.2f}" for each in (few, many)]
        rows.append((name, f"{layers} and {FACTOR * layers}", f"{leaves:,}", *times, with_quartiles(growth)))
        targets.append(Target(f"Growth: {name}", statistics.median(growth), "at most", MOST_GROWTH))
    print_table(["Model", "Layers", "Leaves of the larger", "Seconds", "Seconds", "Growth (quartiles)"], rows)
    print_targets(targets)


if __name__ == "__main__":
    main()
