"""Decoding in threads and in worker processes."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import tensorflow_datasets as tfds

import resnets
from resnets.data import parallel_map
from resnets.data.parallel_map import map_in_batches
from resnets.errors import DataError
from tests.support import ROOT, TIMEOUT_SECONDS, write_classes, write_tfds

# It has no `__main__` guard, and its function cannot be imported, as in a notebook.
UNGUARDED_SCRIPT = """
import os, time
from resnets.data import parallel_map
parallel_map.count_cores = lambda: 2
parallel_map.WORKER_START_SECONDS = 0
print("started", flush=True)
process_ids = set()
for batch in parallel_map.map_in_batches(lambda _: os.getpid(), range(10**9), 16, set):
    process_ids |= batch - {os.getpid()}
    if len(process_ids) == 2:
        print(*process_ids, flush=True)
        time.sleep(1000)
"""


@pytest.fixture
def use_workers(monkeypatch):
    def set_worker_count(count):
        monkeypatch.setattr(parallel_map, "count_cores", lambda: count)
        monkeypatch.setattr(parallel_map, "WORKER_START_SECONDS", 0)

    return set_worker_count


def list_workers():
    children = [c for c in psutil.Process().children() if c.status() != psutil.STATUS_ZOMBIE]
    return [child for child in children if parallel_map.__name__ in child.cmdline()]


def is_running(process_id):
    try:
        return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(("source", "worker_count"), [("files", 3), ("tfrecord", 2)])
def test_workers_give_the_same_examples_as_one_thread(
    source, worker_count, use_workers, tmp_path, capfd
):
    settings = {"data.dir": write_classes(tmp_path / "images", {"a": 9, "b": 9}), "data.size": 16}
    settings["data.crop"] = "scale_aspect"
    if source == "tfrecord":
        features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names="ab")}
        serialize = tfds.features.FeaturesDict(features).serialize_example
        paths = sorted(tmp_path.rglob("*.png"))
        records = [serialize({"image": str(p), "label": p.parent.name}) for p in paths]
        splits = {"train": [records[:8], records[8:16]], "test": [records[16:]]}
        settings["data.dir"] = write_tfds(tmp_path, "shades", features, splits, source)
        settings["data.name"] = "shades"
    train = resnets.load_data(resnets.load_config("finetune", settings)).train

    def read_batches(count):
        use_workers(count)
        batches = train.iterate_training_batches(3, 40, range(5, 20), np.arange(20, 40))
        first = next(batches)
        assert len(list_workers()) == (count if count > 1 else 0)
        return [first, *batches]

    for actual, expected in zip(read_batches(worker_count), read_batches(1), strict=True):
        np.testing.assert_array_equal(actual.images, expected.images)
        np.testing.assert_array_equal(actual.labels, expected.labels)
    assert not list_workers()
    assert "decoding process" not in capfd.readouterr().err


def test_workers_start_only_if_the_consumer_waits_and_much_is_left(monkeypatch):
    monkeypatch.setattr(parallel_map, "count_cores", lambda: 2)
    starts = []
    monkeypatch.setattr(parallel_map._Pool, "start_workers", lambda _: starts.append(True))

    def does_start_workers(batch_count, seconds_per_wait):
        clock = itertools.count(0, seconds_per_wait)
        monkeypatch.setattr(parallel_map, "monotonic", lambda: next(clock))
        starts.clear()
        assert list(map_in_batches(abs, range(batch_count), 1, sum)) == list(range(batch_count))
        return bool(starts)

    assert not does_start_workers(100, 0.001)
    assert not does_start_workers(5, 0.5)
    assert does_start_workers(100, 0.5)


def test_errors_and_signals_in_workers(use_workers, capsys):
    def read_item(item):
        if item == 900:
            raise DataError("Cannot read item 900.")
        return item, os.getpid()

    use_workers(2)
    batches = map_in_batches(read_item, range(2000), 10, list)
    results = next(batches)
    survivor, victim = list_workers()
    for signal_number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        survivor.send_signal(signal_number)  # Even while it starts.
    victim.kill()
    with pytest.raises(DataError, match="item 900"):
        for batch in batches:
            results += batch
    items, process_ids = zip(*results, strict=True)
    assert items == tuple(range(900))
    assert set(process_ids) == {os.getpid(), survivor.pid}
    assert capsys.readouterr().err.count("A decoding process has exited") == 1
    assert not list_workers()


def test_function_that_cannot_be_pickled_runs_in_threads(use_workers, capsys):
    use_workers(2)
    lock = threading.Lock()
    assert list(map_in_batches(lambda n: n + lock.locked(), range(9), 2, sum)) == [1, 5, 9, 13, 8]
    assert "Threads decode instead" in capsys.readouterr().err


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_unguarded_script_runs_once_and_leaves_no_worker(signal_number, tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen(
        [sys.executable, script],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as process:
        try:
            assert process.stdout.readline() == "started\n"
            worker_ids = list(map(int, process.stdout.readline().split()))
            # A terminal sends Ctrl-C to the whole group.
            (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
            output, errors = process.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            process.kill()
    assert (len(worker_ids), output) == (2, "")
    assert errors.count("Traceback") == (signal_number == signal.SIGINT)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while any(map(is_running, worker_ids)):
        assert time.monotonic() < deadline
        time.sleep(0.02)
