"""Starting a benchmark again under torchrun, with one thread a rank."""

import os
import subprocess
import sys
from typing import NoReturn


def relaunch(ranks: int) -> NoReturn:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={ranks}", *sys.argv]
    sys.exit(subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}).returncode)
