"""Two hosts on one machine: network namespaces joined by a veth pair, with no route out.

Each has its own name, mounts and process ids, so whatever was started on it ends with it.

    with two_hosts() as hosts:
        before = hosts.bytes_on_link()
        first, second = map(output_of, hosts.torchrun(script, ranks_each=2).finish())
        crossed = hosts.bytes_on_link() - before
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.processes import ROOT

INTERFACE = "link0"
ADDRESSES = {"host-a": "10.77.0.1", "host-b": "10.77.0.2"}

# A host's first process. It reaps orphans, and ends when the test's process does.
_INIT = "import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True); sys.stdin.read()"
_PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"


class Host:
    def __init__(self, name, scratch, resources, beside=None):
        """A veth pair joins only hosts that share a user namespace: that of the one `beside`."""
        self.name, self.address, self._scratch, self._resources = name, ADDRESSES[name], scratch, resources
        own_user = ["unshare", "--map-root-user"] if beside is None else [*beside._as_user(), "unshare"]
        command = [*own_user, "--net", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._holder = resources.enter_context(
            subprocess.Popen(
                [*command, sys.executable, "-S", "-c", _INIT], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
        )
        self.pid = self._holder.pid
        if not self._holder.stdout.readline():
            raise OSError("unshare was refused")
        self.run("hostname", name)
        self.run("ip", "link", "set", "lo", "up")
        self.resolve_names(ADDRESSES)

    def _as_user(self):
        return ["nsenter", f"--target={self.pid}", "--user", "--preserve-credentials"]

    def _inside(self, command, folder=ROOT):
        pids = f"--pid=/proc/{self.pid}/ns/pid_for_children"
        return [*self._as_user(), "--net", "--uts", "--mount", pids, "env", f"--chdir={folder}", *map(str, command)]

    def run(self, *command):
        environ = os.environ | {"PATH": _PATH}
        return subprocess.run(self._inside(command), check=True, capture_output=True, text=True, env=environ).stdout

    def start(self, *arguments, env=None, cwd=ROOT):
        """Start Python."""
        environ = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
        environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), environ.get("PYTHONPATH")]))
        environ |= {name: str(value) for name, value in (env or {}).items()}
        process = Process(self._inside([sys.executable, *arguments], cwd), environ, self._scratch)
        self._resources.callback(process.end, self)
        return process

    def resolve_names(self, addresses):
        table = Path(tempfile.mkdtemp(dir=self._scratch)) / "hosts"
        table.write_text("127.0.0.1 localhost\n" + "".join(f"{at} {name}\n" for name, at in addresses.items()))
        self.run("mount", "--bind", table, "/etc/hosts")

    def make_private(self, folder):
        """Give this host an empty `folder` of its own. Return the path by which the test sees it."""
        folder.mkdir(parents=True, exist_ok=True)
        self.run("mount", "-t", "tmpfs", "private", folder)
        return Path(f"/proc/{self.pid}/root{folder.resolve()}")

    def kill(self, pid):
        """`pid` is the one that the process itself sees."""
        self.run("sh", "-c", f"kill -9 {int(pid)}")

    def power_off(self):
        self._holder.stdin.close()


class Process:
    def __init__(self, command, environ, scratch):
        folder = Path(tempfile.mkdtemp(dir=scratch))
        self._out, self._err = folder / "out", folder / "err"
        with open(self._out, "w") as out, open(self._err, "w") as err:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=environ)

    def so_far(self):
        process = self._process
        return subprocess.CompletedProcess(process.args, process.poll(), self._out.read_text(), self._err.read_text())

    def end(self, host):
        host.power_off()
        self._process.wait()


class Job(list):
    """Processes that run together."""

    def wait_until(self, happened, patience=400):
        deadline = time.monotonic() + patience
        while True:
            states = [process.so_far() for process in self]
            if happened(states):
                return states
            over = all(state.returncode is not None for state in states)
            assert not over and time.monotonic() < deadline, "\n".join(
                state.stdout[-3000:] + state.stderr[-5000:] for state in states
            )
            time.sleep(0.05)

    def wait_for_output(self, text, patience=400):
        """What all have printed, once it holds `text`."""
        states = self.wait_until(lambda states: any(text in state.stdout for state in states), patience)
        return "".join(state.stdout for state in states)

    def finish(self, patience=400):
        """A `CompletedProcess` for each."""
        return self.wait_until(lambda states: all(state.returncode is not None for state in states), patience)


class Hosts(tuple):
    def torchrun(self, *arguments, ranks_each=1, options=None, **start_options):
        """One torchrun a host. Unless `options` replace the rendezvous, the first host has the first ranks."""
        job = Job()
        for number, host in enumerate(self):
            static = [f"--node-rank={number}", f"--master-addr={self[0].name}", "--master-port=29500"]
            launcher = ["-m", "torch.distributed.run", f"--nnodes={len(self)}", f"--nproc-per-node={ranks_each}"]
            job.append(host.start(*launcher, *(static if options is None else options), *arguments, **start_options))
        return job

    def bytes_on_link(self):
        """In both directions so far, with the packets' headers."""
        return link_bytes(f"/proc/{self[0].pid}/net/dev")

    def cut_link(self):
        self[1].run("ip", "link", "set", INTERFACE, "down")

    def mend_link(self):
        self[1].run("ip", "link", "set", INTERFACE, "up")


def link_bytes(table="/proc/net/dev"):
    """As `Hosts.bytes_on_link`, for a program on one of the hosts."""
    rows = dict(line.strip().split(":") for line in Path(table).read_text().splitlines()[2:])
    counters = rows[INTERFACE].split()
    return int(counters[0]) + int(counters[8])


@contextlib.contextmanager
def two_hosts():
    """Skips the test where they cannot be made."""
    with contextlib.ExitStack() as resources:
        scratch = resources.enter_context(tempfile.TemporaryDirectory())
        try:
            first = Host("host-a", scratch, resources)
            second = Host("host-b", scratch, resources, beside=first)
            pair = ["ip", "link", "add", INTERFACE, "type", "veth", "peer", "name", INTERFACE, "netns", str(second.pid)]
            environ = os.environ | {"PATH": _PATH}
            subprocess.run([*first._as_user(), "--net", *pair], check=True, capture_output=True, env=environ)
            for host in first, second:
                host.run("ip", "address", "add", f"{host.address}/24", "dev", INTERFACE)
                host.run("ip", "link", "set", INTERFACE, "up")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces cannot be made here: {error} {getattr(error, 'stderr', '')}")
        yield Hosts([first, second])
