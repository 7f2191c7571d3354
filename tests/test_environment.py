"""No path, terminal, file system, memory limit or plotting setting loses work."""

import errno
import fcntl
import os
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
from PIL import Image

import resnets
from resnets.runs import figures, file_io
from resnets.runs.checkpoints import Checkpoints
from resnets.training import memory
from resnets.training.signals import defer_signals
from tests.run_fixtures import ONE_UNIT, draw_run_figures
from tests.support import (
    ROOT,
    TIMEOUT_SECONDS,
    assert_trees_close,
    load_last_checkpoint,
    make_tiny_config,
    make_tiny_flags,
    read_file_tree,
    start_command,
    wait_for_checkpoint,
    wait_for_success,
)

TREE = {"step": np.asarray(1), "params": {"kernel": np.arange(6.0)}}


@pytest.mark.parametrize(
    "name", ["[2027] thesis", "lr[0.1]", "a**b?", "50%20 #1|x", "gs:", "\udcff"]
)
def test_a_checkpoint_restores_below_any_directory_name(name, tmp_path):
    checkpoints = Checkpoints(tmp_path / name / "checkpoints")
    checkpoints.save(1, TREE)
    assert (checkpoints.path / "1" / "manifest.ocdbt").exists()
    assert_trees_close(checkpoints.restore(checkpoints.require_valid_step(None)), TREE)


def test_a_checkpoint_that_orbax_left_unmerged_restores(tmp_path):
    checkpoints = Checkpoints(tmp_path / "lr[0.1]")
    checkpoints.save(1, TREE)
    for file in *checkpoints.path.glob("1/d/*"), checkpoints.path / "1" / "manifest.ocdbt":
        file.unlink()
    assert_trees_close(checkpoints.restore(1), TREE)


def test_outputs_replace_only_unedited_outputs(tmp_path):
    for content in b"first", b"second":
        file_io.write_outputs(tmp_path, {"report.md": content})
    assert (tmp_path / "report.md").read_bytes() == b"second"
    for name in "report.tex", "report.md":  # The user's file, then an edited output.
        (tmp_path / name).write_text("a thesis")
        before = read_file_tree(tmp_path)
        with pytest.raises(resnets.ResnetsError, match=f"{name} exists"):
            file_io.write_outputs(tmp_path, {"report.csv": b"new", name: b"new"})
        assert read_file_tree(tmp_path) == before


def test_saliency_does_not_overwrite_a_users_image(tmp_path, cli):
    photo = tmp_path / "photo.png"
    Image.new("RGB", (990, 330)).save(photo)  # This is the size of 0.4.0's saliency figures.
    original = photo.read_bytes()
    status, _, errors = cli("saliency", ROOT / "tests" / "run_format_1", "test:0", f"--out={photo}")
    assert (status, photo.read_bytes()) == (1, original)
    assert "photo.png exists" in errors


def test_a_closed_pipe_saves_the_run(tmp_path):
    flags = make_tiny_flags(**ONE_UNIT, train__steps=10**6, train__checkpoint_every=10**6)
    process = start_command(*flags, f"--workdir={tmp_path}")
    process.stdout.close()
    try:
        wait_for_checkpoint(Checkpoints(tmp_path / "checkpoints"), 0, process)
        assert process.wait(TIMEOUT_SECONDS) == -signal.SIGTERM
    finally:
        process.kill()


@pytest.mark.parametrize("arguments", [["--help"], ["summary", "--config=quickstart"]])
def test_a_closed_pipe_gives_no_traceback(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "resnets.main", *arguments]
    process = subprocess.run(
        command, stdout=writer, stderr=subprocess.PIPE, cwd=ROOT, timeout=TIMEOUT_SECONDS
    )
    os.close(writer)
    assert process.stderr == b""


def test_a_path_in_a_message_cannot_control_the_terminal(cli):
    assert "error: é\\x1b[2J\\r is not a run directory" in cli("evaluate", "é\x1b[2J\r")[2]


def test_a_run_under_nohup_ignores_sighup():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with defer_signals() as received:
            signal.raise_signal(signal.SIGHUP)
            assert not received
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_training_works_with_an_unknown_matplotlib_backend_x64_and_three_devices(tmp_path):
    environment = {"MPLBACKEND": "not_installed", "JAX_ENABLE_X64": "1", "JAX_NUM_CPU_DEVICES": "3"}
    flags = make_tiny_flags(**ONE_UNIT)
    out = wait_for_success(start_command(*flags, f"--workdir={tmp_path}", **environment))
    assert "does not divide over 3 devices" in out
    assert (tmp_path / "curves.png").exists()
    weights = load_last_checkpoint(tmp_path)["params"]
    assert {array.dtype for array in jax.tree.leaves(weights)} == {np.dtype("float32")}


@pytest.mark.parametrize(("command", "expected"), [("predict", "false"), ("train", None)])
def test_only_training_reserves_gpu_memory(command, expected, cli, monkeypatch):
    monkeypatch.setenv(name := "XLA_PYTHON_CLIENT_PREALLOCATE", "")
    monkeypatch.delenv(name)
    arguments = {"predict": ["missing", "missing.png"], "train": ["--config=missing"]}
    assert "missing" in cli(command, *arguments[command])[2]
    assert os.environ.get(name) == expected


@draw_run_figures()
def test_a_failed_figure_does_not_lose_the_result(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(figures, "plot_curves", lambda *_: 1 / 0)
    resnets.train(make_tiny_config(), tmp_path)
    assert (tmp_path / "result.json").exists()
    assert "Cannot draw the figures" in capsys.readouterr().err


@pytest.mark.parametrize(("function", "code"), [("flock", errno.ENOSYS), ("lockf", errno.ENOLCK)])
def test_a_file_system_without_locks_is_refused_before_step_1(
    function, code, tmp_path, monkeypatch
):
    def fail_to_lock(*_):
        raise OSError(code, os.strerror(code))

    resnets.load_data(make_tiny_config())
    monkeypatch.setattr(fcntl, function, fail_to_lock)
    with pytest.raises(resnets.ResnetsError, match="file locking"):
        resnets.train(make_tiny_config(), tmp_path)
    assert not read_file_tree(tmp_path)


@pytest.mark.parametrize(
    ("membership", "contents"),
    [
        (
            "0::/job/step",
            {
                "job/step/memory.max": "max",
                "job/memory.max": "500000000",
                "job/memory.current": "400000000",
                "job/memory.stat": "anon 300000000\ninactive_file 100000000",
            },
        ),
        (
            "4:memory:/docker/not-mounted\n1:cpu:/",
            {
                "memory/memory.limit_in_bytes": "500000000",
                "memory/memory.usage_in_bytes": "400000000",
                "memory/memory.stat": "inactive_file 5\ntotal_inactive_file 100000000",
            },
        ),
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_the_memory_check_sees_a_containers_limit(membership, contents, tmp_path, monkeypatch):
    for name, text in {"cgroup": membership, **contents}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    assert memory.get_capacity(jax.devices()[0]) == 500_000_000
    memory.require_memory(200_000_000, "A step", "")
    with pytest.raises(resnets.ResnetsError, match="0.2 GB is free under the container's limit"):
        memory.require_memory(200_000_001, "A step", "")
