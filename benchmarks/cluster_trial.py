"""Interrupts and resumes a streamed run on two hosts: sudo python -m benchmarks.cluster_trial

The hosts are network namespaces that reach only each other. Each has its own host name and home
directory. Every interrupted run must end bit-identical to an uninterrupted one. It needs Linux and
Debian's iproute2, and for the SLURM trial slurmctld, slurmd, slurm-client and munge.
"""

import argparse
import contextlib
import os
import secrets
import signal
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

from benchmarks.case import write_photographs
from resnets.runs.checkpoints import Checkpoints

ROOT, TIMEOUT_SECONDS = Path(__file__).parents[1], 300
ADDRESSES = {"host0": "10.99.0.1", "host1": "10.99.0.2"}
SETTINGS = {
    "data.dir": "~/images",
    "data.size": 64,
    "data.crop": "scale_aspect",
    "model.width": 1 / 16,
    "model.bn_groups": 2,
    "train.batch_size": 8,
    "train.steps": 60,
    "train.log_every": 5,
    "train.eval_every": 30,
    "train.checkpoint_every": 10,
}
FLAGS = ["--config=finetune", *(f"--config.{name}={value}" for name, value in SETTINGS.items())]
ENTER_HOST = """set -e
hostname "$1"
mount --bind "$2/hosts" /etc/hosts
mount --bind "$2/$1" "$HOME"
cd "$HOME"
shift 2
exec "$@"
"""
SLURM_CONF = """ClusterName=trial
SlurmctldHost=host0
SlurmUser=root
AuthInfo=socket={directory}/munge.socket,cred_expire=10
StateSaveLocation={directory}/state
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/home/slurmd.pid
SlurmdSpoolDir={directory}/home/spool
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
MailProg=/bin/true
GresTypes=gpu
NodeName=host[0-1] CPUs=8 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES
"""


class Hosts:
    def __init__(self, directory: Path, exit_stack: contextlib.ExitStack) -> None:
        self.directory, self._exit_stack = directory, exit_stack
        self.namespaces = {host: f"resnets-{os.getpid()}-{host}" for host in ADDRESSES}
        (directory / "home").mkdir()
        lines = [f"{address} {host}\n" for host, address in ADDRESSES.items()]
        (directory / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
        for host, namespace in self.namespaces.items():
            write_photographs(directory / host / "images", 40)
            run_ip(f"netns add {namespace}")
            exit_stack.callback(self._remove_host, host)
        first, second = self.namespaces.values()
        run_ip(f"-n {first} link add host0 type veth peer name host1 netns {second}")
        for host, namespace in self.namespaces.items():
            run_ip(f"-n {namespace} address add {ADDRESSES[host]}/24 dev {host}")
            run_ip(f"-n {namespace} link set {host} up")
            run_ip(f"-n {namespace} link set lo up")

    def _remove_host(self, host: str) -> None:
        for process in self.list_processes(host):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        run_ip(f"netns delete {self.namespaces[host]}")

    def list_processes(self, host: str, argument: str | None = None) -> list[psutil.Process]:
        """Returns the processes that this trial has started on `host`, and their descendants."""
        processes = []
        for process_id in run_ip(f"netns pids {self.namespaces[host]}").split():
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(int(process_id))
                if argument is None or argument in process.cmdline():
                    processes.append(process)
        return processes

    def start(self, host: str, *command: object, **options: Any) -> subprocess.Popen[str]:
        environment = {
            "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin",
            "HOME": str(self.directory / "home"),
            "PYTHONPATH": str(ROOT),
            "SLURM_CONF": str(self.directory / "slurm.conf"),
            "JAX_PLATFORMS": "cpu",
            "XLA_FLAGS": "--xla_backend_optimization_level=0",
        }
        prefix = ["ip", "netns", "exec", self.namespaces[host], "unshare", "--uts", "--mount"]
        arguments = [*prefix, "sh", "-c", ENTER_HOST, "sh", host, self.directory, *command]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
        return subprocess.Popen(list(map(str, arguments)), env=environment, **options)

    def start_daemon(self, host: str, name: str, *arguments: object) -> None:
        with (self.directory / f"{name}-{host}.log").open("w") as log_file:
            daemon = self.start(host, name, *arguments, stdout=log_file)
        self._exit_stack.callback(daemon.wait, TIMEOUT_SECONDS)
        self._exit_stack.callback(daemon.terminate)

    def run(self, *command: object) -> str:
        return wait_for_status(self.start("host0", *command), True).strip()


def run_ip(arguments: str) -> str:
    return subprocess.check_output(["ip", *arguments.split()], text=True)


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"No progress in {TIMEOUT_SECONDS} s."
        time.sleep(0.5)


def wait_for_status(process: subprocess.Popen[str], must_succeed: bool) -> str:
    output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
    assert (process.returncode == 0) == must_succeed and "Traceback" not in output, output
    return output


def find_last_step(run: Path) -> int:
    return max(Checkpoints(run / "checkpoints").list_steps(), default=0)


def assert_same_run(run: Path, reference: Path) -> None:
    states = (
        Checkpoints(r / "checkpoints").restore(SETTINGS["train.steps"]) for r in (run, reference)
    )
    jax.tree.map(np.testing.assert_array_equal, *states)
    for name in "metrics.jsonl", "result.json":
        assert (run / name).read_text() == (reference / name).read_text(), name
    print("  The weights, momentum, log and result equal those of the uninterrupted run.")


def start_training(hosts: Hosts, run_name: str) -> list[subprocess.Popen[str]]:
    command = "python", "-m", "resnets.main", *FLAGS, f"--workdir={run_name}", "--processes=2"
    return [
        hosts.start(host, *command, "--coordinator=host0:1234", f"--process={index}")
        for index, host in enumerate(ADDRESSES)
    ]


def run_coordinator_trial(hosts: Hosts) -> Path:
    """The run directory is in host0's home, which host1 cannot see."""
    run, (leader, follower) = hosts.directory / "host0" / "killed", start_training(hosts, "killed")
    wait_until(lambda: find_last_step(run) or leader.poll() is not None)
    follower.kill()
    assert "Lost contact" in (output := wait_for_status(leader, False)), output
    print(f"  After SIGKILL on host1, host0 exited. Step {find_last_step(run)} is saved.")
    output, _ = (wait_for_status(process, True) for process in start_training(hosts, "killed"))
    assert "Resuming at step" in output and not (hosts.directory / "host1" / "killed").exists()
    return run


def start_slurm(hosts: Hosts) -> None:
    directory = hosts.directory
    (directory / "slurm.conf").write_text(SLURM_CONF.format(directory=directory))
    os.mknod(directory / "gpu", stat.S_IFCHR | 0o600, os.stat(os.devnull).st_rdev)  # A mock GPU.
    (directory / "gres.conf").write_text(f"Name=gpu File={directory}/gpu\n")
    # No job is confined. This only spares slurmd the search for cgroups, which namespaces hide.
    (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (directory / "munge.key").touch(0o600)
    (directory / "munge.key").write_bytes(secrets.token_bytes(128))
    files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
    flags = [f"--{option}={directory}/munge.{suffix}" for option, suffix in files.items()]
    hosts.start_daemon("host0", "munged", "--foreground", *flags)
    wait_until((directory / "munge.socket").exists)
    hosts.start_daemon("host0", "slurmctld", "-D")
    for host in ADDRESSES:
        (directory / host / "spool").mkdir()
        hosts.start_daemon(host, "slurmd", "-D")
    wait_until(lambda: hosts.run("sinfo", "--noheader", "--format=%D %t") == "2 idle")


def run_slurm_trial(hosts: Hosts) -> Path:
    start_slurm(hosts)
    run, log = hosts.directory / "slurm_run", hosts.directory / "job.log"

    def submit_job() -> str:
        options = "--parsable", "--nodes=2", f"--output={log}"
        return hosts.run("sbatch", *options, ROOT / "launch" / "slurm.sh", run, *FLAGS)

    def get_state(job: str) -> str:
        return hosts.run("squeue", "--noheader", "--states=all", f"--job={job}", "--format=%T")

    def wait_for_state(job: str, expected: str) -> None:
        wait_until(lambda: get_state(job) in (expected, "FAILED", "COMPLETED"))
        assert get_state(job) == expected, log.read_text()

    def wait_for_checkpoint(job: str) -> None:
        step = find_last_step(run)
        wait_until(lambda: find_last_step(run) > step or get_state(job) == "FAILED")

    wait_for_checkpoint(job := submit_job())
    (task,) = hosts.list_processes("host1", "resnets.main")
    task.send_signal(signal.SIGKILL)
    wait_for_state(job, "FAILED")
    print(f"  After SIGKILL on host1, the job failed. Step {find_last_step(run)} is saved.")
    wait_for_checkpoint(job := submit_job())
    hosts.run("scancel", "--batch", "--signal=USR1", job)  # As before the time limit.
    wait_for_state(job, "PENDING")
    assert f"Stopped and saved at step {find_last_step(run)}." in log.read_text()
    print(
        f"  After the time limit's signal, the job saved step {find_last_step(run)} and requeued."
    )
    wait_for_state(job, "COMPLETED")
    assert log.read_text().count("Resuming at step") == 2 and "Traceback" not in log.read_text()
    return run


@contextlib.contextmanager
def print_logs_on_failure(directory: Path) -> Iterator[None]:
    try:
        yield
    except BaseException:
        for path in sorted(directory.glob("*.log")):
            print(f"--- {path.name}\n{path.read_text()[-3000:]}")
        raise


def main() -> None:
    trials = {"coordinator": run_coordinator_trial, "slurm": run_slurm_trial}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=trials)
    only = parser.parse_args().only
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as exit_stack:
        directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
        directory.chmod(0o755)  # munged requires it.
        exit_stack.enter_context(print_logs_on_failure(directory))
        hosts, reference = Hosts(directory, exit_stack), directory / "host0" / "reference"
        for name in [only] if only else trials:
            print(f"Two hosts, joined by {name}:")
            run = trials[name](hosts)
            if not reference.exists():
                for process in start_training(hosts, reference.name):
                    wait_for_status(process, True)
            assert_same_run(run, reference)


if __name__ == "__main__":
    main()
