"""A study's one run a GPU. The GPUs are mocks, and every process trains on the CPU."""

import os
import signal
import sys
import time
from types import SimpleNamespace
from unittest import mock

import jax
import psutil
import pytest

import resnets
from resnets.studies import gpu_workers, runner
from resnets.studies.planner import make_plan
from tests.support import TIMEOUT_SECONDS, write_classes

SMALL = {"model.stages": (1,), "model.unit": "single", "model.width": 0.25, "train.steps": 2}
SMALL |= {"speed.kernels": "xla"}  # It compiles fastest.
OTHER_GPUS = [SimpleNamespace(local_hardware_id=index) for index in (1, 2, 3)]


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-5f,6,7")
    monkeypatch.setattr(gpu_workers, "list_gpus", lambda: [jax.devices()[0], *OTHER_GPUS])


def wait_for_file(directory, pattern):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not any(directory.glob(pattern)):
        assert time.monotonic() < deadline, [log.read_text() for log in directory.glob("*.log")]
        time.sleep(0.05)


def test_two_runs_train_at_once_on_two_gpus(four_gpus, tmp_path, capsys):
    class Halved(resnets.Shortcut):  # As in a notebook, no other process can import it.
        def __call__(self, skip, branch, unit):
            return skip / 2 + branch

    def train_beside_worker(config, path, **options):
        assert jax.default_device.value == jax.devices()[0]
        (worker,) = (c for c in psutil.Process().children() if gpu_workers.__name__ in c.cmdline())
        assert worker.environ()["CUDA_VISIBLE_DEVICES"] == "GPU-5f"
        wait_for_file(tmp_path, "*/seed1/config.json")
        return resnets.train(config, path, **options)

    rows = [resnets.Row("halved", {"model.shortcut": Halved()})]
    with (
        mock.patch.object(runner, "train", side_effect=train_beside_worker) as train,
        mock.patch("resnets.runs.figures.render_run_figures", return_value={}),
    ):
        resnets.study(resnets.Study("quickstart", rows, seeds=2, overrides=SMALL), tmp_path)
    assert [call.args[0].seed for call in train.call_args_list] == [0]
    assert len(list(tmp_path.glob("halved-*/seed*/result.json"))) == 2
    (log,) = tmp_path.glob("*.log")
    assert (log.name, log.read_text().count("halved, seed")) == ("gpu1.log", 1)
    assert "warning" not in capsys.readouterr().err


def test_gpu_count_follows_the_runs_and_the_data(four_gpus, tmp_path):
    def count_gpus(config, row, seeds, overrides=None):
        study = resnets.Study(config, [row], seeds=seeds)
        return len(runner._choose_gpus(make_plan(study, tmp_path / "s", None, 1, overrides, None)))

    plain, searched = resnets.Row("a", {}), resnets.Row("b", search={"train.momentum": [0.8, 0.9]})
    assert [count_gpus("quickstart", plain, seeds) for seeds in (1, 3, 9)] == [1, 3, 4]
    assert count_gpus("quickstart", searched, 1) == 3
    images = write_classes(tmp_path / "images", {"a": 20, "b": 20})
    assert count_gpus("finetune", plain, 9, {"data.dir": images, "data.size": 64}) == 0


def test_interrupt_stops_the_workers_and_waits_for_them(tmp_path):
    def save_on_sigterm():
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("saved"))
        (tmp_path / "started").touch()
        time.sleep(TIMEOUT_SECONDS)

    with (
        pytest.raises(KeyboardInterrupt),
        gpu_workers.run_workers(save_on_sigterm, OTHER_GPUS[:1], tmp_path),
    ):
        wait_for_file(tmp_path, "started")
        raise KeyboardInterrupt
    assert (tmp_path / "gpu1.log").read_text().endswith("saved\n")


def test_worker_without_its_gpu_does_not_train_on_the_cpu(tmp_path, capsys):
    with (
        mock.patch("jax.default_backend", return_value="gpu"),
        gpu_workers.run_workers(os.abort, OTHER_GPUS[:1], tmp_path),
    ):
        pass
    assert "A worker exited with status 1" in capsys.readouterr().err
    assert "backend cpu, not gpu" in (tmp_path / "gpu1.log").read_text()
