"""Run an unchanged script on Ray Train, as torchrun would: `python on_ray.py --workers=8 --gpu train.py ...`.

It joins the cluster at RAY_ADDRESS, or else starts a local one. Every host must have the script at the same path.
"""

import argparse
import os
import runpy
import sys

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer


def run_script(config: dict[str, list[str]]) -> None:
    """Ray has made the process group by now, and `fz.Mesh` joins it."""
    sys.argv = config["argv"]
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, required=True)
    parser.add_argument("--gpu", action="store_true", help="give each worker a GPU")
    parser.add_argument("--max-restarts", type=int, default=0)
    parser.add_argument("--storage", help="a shared folder for Ray's own records (default: ~/ray_results)")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's; give its paths in full")
    given = parser.parse_args()
    ray.init(include_dashboard=False)
    TorchTrainer(
        run_script,
        train_loop_config={"argv": [os.path.abspath(given.script), *given.arguments]},
        scaling_config=ScalingConfig(num_workers=given.workers, use_gpu=given.gpu),
        run_config=RunConfig(storage_path=given.storage, failure_config=FailureConfig(given.max_restarts)),
    ).fit()


if __name__ == "__main__":
    main()
