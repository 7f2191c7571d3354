"""The launch scripts and `--distributed`, with mocks of the commands that they call."""

import os
import signal
import subprocess
import sys
from unittest import mock

import pytest

from resnets.training import distributed
from tests.support import ROOT, TIMEOUT_SECONDS, wait_until

UNSAFE_FLAG = "--config.data.dir=/my data/$(it's)"


@pytest.fixture
def launch(tmp_path):
    """Starts a script. Each mock logs its arguments, one per line, and then runs its body."""

    def start_script(script, arguments, bodies, **environment):
        for name, body in bodies.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" >> {name}.log\n{body}\n')
            (tmp_path / name).chmod(0o755)
        environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", **environment}
        return subprocess.Popen(
            [ROOT / "launch" / script, *arguments], cwd=tmp_path, env=environment, process_group=0
        )

    return start_script


def test_gpus_script_sets_the_visible_devices(launch, tmp_path):
    bodies = {"python": "exit ${CUDA_VISIBLE_DEVICES#2,}"}
    assert launch("gpus.sh", ["2,3", UNSAFE_FLAG], bodies).wait(TIMEOUT_SECONDS) == 3
    assert (tmp_path / "python.log").read_text().splitlines() == ["-m", "resnets.main", UNSAFE_FLAG]


@pytest.mark.skipif(sys.platform != "linux", reason="a TPU host has flock and GNU tail")
def test_tpu_run_gets_its_arguments_and_outlives_the_connection(launch, tmp_path):
    command = "resnets-env/bin/resnets"
    bodies = {
        "gcloud": 'for last; do :; done; exec bash -c "${last#--command=}"',
        "python3": "",
        "resnets-uv/bin/uv": "",
        command: "until [ -e finish ]; do sleep 0.02; done; echo finished; exit 3",
    }
    arguments = ["name", "zone", "url", UNSAFE_FLAG]
    job = launch("tpu_slice.sh", arguments, bodies)
    try:
        wait_until((tmp_path / f"{command}.log").exists, job)
        os.killpg(job.pid, signal.SIGHUP)
        assert job.wait(TIMEOUT_SECONDS) == -signal.SIGHUP
        assert (
            launch("tpu_slice.sh", arguments, {}).wait(TIMEOUT_SECONDS) == 1
        )  # It is in progress.
    finally:
        (tmp_path / "finish").touch()
    subprocess.run(["flock", tmp_path / "resnets.lock", "true"], timeout=TIMEOUT_SECONDS)
    assert (tmp_path / "resnets.log").read_text() == "finished\n"
    assert "--worker=all" in (tmp_path / "gcloud.log").read_text().splitlines()
    assert (tmp_path / f"{command}.log").read_text().splitlines() == ["--distributed", UNSAFE_FLAG]
    assert launch("tpu_slice.sh", arguments, {}).wait(TIMEOUT_SECONDS) == 3


@pytest.mark.parametrize(
    ("signal_number", "status", "next_command"),
    [(signal.SIGUSR1, 143, "scontrol"), (signal.SIGTERM, 143, "sleep"), (signal.SIGUSR1, 0, None)],
    ids=["time limit", "pre-emption", "finished before the limit"],
)
def test_slurm_waits_for_the_checkpoint_before_requeuing(
    signal_number, status, next_command, launch, tmp_path
):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / ".lock").touch()
    bodies = {
        "srun": f"until [ -e scancel.log ]; do /bin/sleep 0.05; done; touch saved; exit {status}",
        "scancel": "",
        "scontrol": "mv saved saved_first",
        "sleep": "mv saved saved_first",
    }
    job = launch(
        "slurm.sh", ["run", UNSAFE_FLAG], bodies, SLURM_JOB_ID="7", SLURM_RESTART_COUNT="1"
    )
    wait_until((tmp_path / "srun.log").exists, job)
    job.send_signal(signal_number)
    assert job.wait(TIMEOUT_SECONDS) == status
    assert not (tmp_path / "run" / ".lock").exists()
    assert (tmp_path / "srun.log").read_text().splitlines()[-1] == UNSAFE_FLAG
    called = {name for name in ("scontrol", "sleep") if (tmp_path / f"{name}.log").exists()}
    assert called == {next_command} - {None}
    assert (tmp_path / "saved_first").exists() == bool(next_command)


def test_study_gets_one_worker_per_gpu(launch, tmp_path):
    bodies = {"python": 'echo "on $CUDA_VISIBLE_DEVICES"'}
    job = launch("study_gpus.sh", ["2,3", "a study", "pelu", UNSAFE_FLAG], bodies)
    assert job.wait(TIMEOUT_SECONDS) == 0
    logs = {log.name: log.read_text() for log in (tmp_path / "a study").iterdir()}
    assert logs == {"gpu2.log": "on 2\n", "gpu3.log": "on 3\n"}
    arguments = (tmp_path / "python.log").read_text().splitlines()
    assert (arguments.count(UNSAFE_FLAG), arguments[-2:]) == (2, ["report", "a study"])


def test_slurm_study_workers_are_not_distributed(launch, tmp_path):
    assert launch("slurm.sh", ["dir", "study", "pelu"], {"srun": ""}).wait(TIMEOUT_SECONDS) == 0
    arguments = (tmp_path / "srun.log").read_text().splitlines()
    assert arguments[-4:] == ["resnets.main", "--workdir=dir", "study", "pelu"]


@pytest.mark.parametrize(
    ("task_count", "visible_gpus", "expected"),
    [(8, "0,1,2,3", None), (8, "2", [0]), (2, "4,5,6", [0, 1, 2]), (2, "", None)],
    ids=["a task for each GPU", "tasks bound to GPUs", "a task for each node", "no GPU"],
)
def test_slurm_task_uses_the_gpus_that_it_was_given(task_count, visible_gpus, expected):
    environment = {"SLURM_STEP_NODELIST": "node[0-1]", "SLURM_STEP_NUM_NODES": "2"}
    environment |= {"SLURM_NTASKS": str(task_count), "CUDA_VISIBLE_DEVICES": visible_gpus}
    with mock.patch.dict(os.environ, environment), mock.patch("jax.distributed.initialize") as join:
        distributed.initialize(None, None, None)
    assert join.call_args.kwargs["cluster_detection_method"] == "slurm"
    assert join.call_args.kwargs.get("local_device_ids") == expected


def test_distributed_outside_a_cluster_names_the_alternatives(cli, monkeypatch):
    monkeypatch.delenv("SLURM_STEP_NODELIST", raising=False)
    with mock.patch("jax.distributed.initialize", side_effect=ValueError("No address.")):
        status, _, errors = cli("--config=quickstart", "--distributed")
    assert status == 2
    assert "srun" in errors and "--coordinator" in errors


def test_sigterm_leaks_no_semaphore():
    program = (
        "from resnets import console; console.log_info('x'); import os; os.kill(os.getpid(), 15)"
    )
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, timeout=TIMEOUT_SECONDS
    )
    assert (result.returncode, result.stderr) == (-signal.SIGTERM, b"")
