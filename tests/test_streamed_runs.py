"""Runs on a directory of images: in one process, in two, and from a parent run's weights."""

import json
import shutil
import signal
import socket
from functools import partial
from unittest import mock

import numpy as np
import psutil
import pytest

import resnets
from resnets.data import parallel_map
from resnets.main import main
from resnets.runs.checkpoints import Checkpoints
from resnets.training.trainer import Trainer
from tests.forked_command import ForkedCommand, signal_after_checkpoint
from tests.run_fixtures import ONE_UNIT
from tests.support import (
    assert_same_run,
    assert_trees_close,
    copy_rewound_run,
    load_last_checkpoint,
    make_directory_flags,
    make_tiny_flags,
    start_command,
    wait_for_exit,
    wait_for_success,
    write_classes,
)

SETTINGS = {"train__checkpoint_every": 5, "model__bn_groups": 2, "data__color_jitter": 0.4}
# At learning_rate=0, nothing amplifies rounding, and the momentum still sums every gradient.
SETTINGS |= {"train__learning_rate": 0, "data__size": 64, "data__crop": "scale"}
SETTINGS |= {"data__flip": True}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The image directory, and the directory of a finished run on it."""
    root = tmp_path_factory.mktemp("streamed")
    images = write_classes(root / "images", dict.fromkeys("abcdefghijk", 4))
    assert main([*make_directory_flags(images, **SETTINGS), f"--workdir={root / 'run'}"]) == 0
    return images, root / "run"


def test_resume_continues_with_the_next_example(trained, tmp_path, cli):
    images, run = trained
    resumed = copy_rewound_run(run, tmp_path / "run", 5)
    assert (
        "Resuming at step 5"
        in cli(*make_directory_flags(images, **SETTINGS), f"--workdir={resumed}")[1]
    )
    assert_same_run(resumed, run)


def test_steps_queued_as_on_an_accelerator_give_the_same_run(trained, tmp_path, monkeypatch):
    """The CPU takes the accelerators' path, and worker processes decode the batches."""
    images, run = trained
    monkeypatch.setattr(
        Trainer, "loops_on_device", property(lambda _: False, lambda *_: None), False
    )
    monkeypatch.setattr(parallel_map, "count_cores", lambda: 2)
    monkeypatch.setattr(parallel_map, "WORKER_START_SECONDS", 0)
    resumed = copy_rewound_run(run, tmp_path / "run", 5)
    with mock.patch.object(parallel_map, "_Worker", wraps=parallel_map._Worker) as start_worker:
        assert main([*make_directory_flags(images, **SETTINGS), f"--workdir={resumed}"]) == 0
    assert start_worker.called
    assert not [c for c in psutil.Process().children() if parallel_map.__name__ in c.cmdline()]
    assert_trees_close(load_last_checkpoint(resumed), load_last_checkpoint(run), 1e-4)


@pytest.mark.parametrize("average", ["softmax", "logits"])
def test_ten_crops_at_another_size_count_every_image_once(average, trained):
    overrides = {"eval.crops": 10, "eval.size": 80, "eval.average": average, "train.batch_size": 40}
    scores, model = resnets.evaluate(trained[1], overrides), resnets.load(trained[1])
    model.config.eval.size = 80
    files = resnets.load_data(model.config).test.source
    logits = np.array([model(model.read_image(path, 10)) for path in files.paths], float)
    if average == "logits":
        logits = logits.mean(1, keepdims=True)
    probabilities = (np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)).mean(1)
    label_probabilities = probabilities[np.arange(11), files.labels]
    ranks = (probabilities > label_probabilities[:, None]).sum(1)
    names = "test_examples", "test_loss", "test_error", "test_top5_error"
    expected = (
        11,
        -np.log(label_probabilities).mean(),
        100 * (ranks >= 1).mean(),
        100 * (ranks >= 5).mean(),
    )
    assert [scores[name] for name in names] == pytest.approx(expected, rel=1e-4)
    (predicted,) = resnets.predict(trained[1], files.paths[0], 11, overrides)
    assert [c["probability"] for c in predicted["classes"]] == pytest.approx(
        sorted(probabilities[0])[::-1], 1e-4
    )


def test_new_directory_without_splits_is_scored_entirely(trained, tmp_path):
    write_classes(tmp_path, dict.fromkeys("abcdefghijk", 2), seed=1)
    assert resnets.evaluate(trained[1], {"data.dir": tmp_path})["test_examples"] == 22


def test_run_predicts_without_its_data(trained, tmp_path, cli):
    images, run = trained
    files = [shutil.copy(images / name / "0.png", tmp_path / f"{name}.png") for name in "ab"]
    images.rename(tmp_path / "moved")
    try:
        rows = json.loads(cli("predict", run, *files, "--top=2", "--json")[1])
    finally:
        (tmp_path / "moved").rename(images)
    assert [row["file"] for row in rows] == list(map(str, files))
    assert [c["name"] for c in rows[0]["classes"]] == [
        "abcdefghijk"[c["index"]] for c in rows[0]["classes"]
    ]


def test_child_run_starts_from_parent_weights_with_a_new_head(trained, tmp_path, cli):
    parent = shutil.copytree(trained[1], tmp_path / "parent")
    images = write_classes(tmp_path / "images", {"x": 5, "y": 5})
    settings = {
        "seed": 1,
        "train__init_from": parent,
        "train__learning_rate": 0,
        "train__checkpoint_every": 5,
    }
    arguments = [*make_directory_flags(images, **settings), f"--workdir={tmp_path / 'child'}"]
    assert cli(*arguments)[0] == 0
    before, after = (
        load_last_checkpoint(tmp_path / name)["params"] for name in ("parent", "child")
    )
    assert after.pop("head")["dense"]["bias"].shape == (2,)
    assert_trees_close(after, {name: before[name] for name in after})
    lineage = json.loads((tmp_path / "child" / "config.json").read_text())["parent"]
    assert (lineage["source"], lineage["step"]) == (str(parent), 12)

    assert (
        "model.stem_pool: stored padded, requested ceil"
        in cli(*arguments, "--config.model.stem_pool=ceil")[2]
    )
    shutil.rmtree(parent / "checkpoints" / "12")
    assert "the starting weights' digest" in cli(*arguments)[2]
    shutil.rmtree(parent)
    resumed = copy_rewound_run(tmp_path / "child", tmp_path / "resumed", 5)
    assert "Resuming at step 5" in cli(*arguments, f"--workdir={resumed}")[1]


def start_two_processes(start_process, *arguments, **options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"--coordinator=127.0.0.1:{listener.getsockname()[1]}"
    return [
        start_process(*arguments, address, "--processes=2", f"--process={n}", **options)
        for n in (0, 1)
    ]


def test_two_processes_match_one_and_only_the_leader_writes(trained, tmp_path):
    images, single_process_run = trained
    arguments = *make_directory_flags(images, **SETTINGS), f"--workdir={tmp_path}"
    first, second = map(wait_for_success, start_two_processes(start_command, *arguments))
    assert "2 × cpu" in first
    assert "step" not in second
    assert_trees_close(
        load_last_checkpoint(tmp_path), load_last_checkpoint(single_process_run), 2e-3
    )
    rows = [resnets.load(run).history for run in (tmp_path, single_process_run)]
    assert_trees_close(*rows, 2e-3)
    assert len(list(tmp_path.glob("events.out.*"))) == 1


def test_stopping_or_killing_one_process_preserves_progress(tmp_path, cli):
    settings = {"train__steps": 30, "train__checkpoint_every": 5, "train__learning_rate": 0.001}
    flags = make_tiny_flags(**settings, **ONE_UNIT)
    checkpoints = Checkpoints(tmp_path / "two" / "checkpoints")
    messages = {
        signal.SIGTERM: "Stopped and saved",
        signal.SIGKILL: "Lost contact",
        signal.SIGSTOP: "stalled for",  # The other process then blocks in a collective.
    }
    for signal_number, message in messages.items():
        saved_step = max(checkpoints.list_steps(), default=0)
        setup = partial(signal_after_checkpoint, signal_number, process_index=1)
        first, second = start_two_processes(
            ForkedCommand, *flags, f"--workdir={tmp_path / 'two'}", setup=setup
        )
        try:
            output = wait_for_exit(first)
        finally:
            second.kill()
            wait_for_exit(second)
        assert first.returncode
        assert "Traceback" not in output
        assert message in output
        assert checkpoints.find_latest_valid_step() == checkpoints.list_steps()[-1] > saved_step
    flags.append("--config.train.checkpoint_every=30")
    assert "Resuming" in cli(*flags, f"--workdir={tmp_path / 'two'}")[1]
    cli(*flags, f"--workdir={tmp_path / 'one'}")
    single, distributed = (
        load_last_checkpoint(tmp_path / name)["params"] for name in ("one", "two")
    )
    assert_trees_close(distributed, single, 2e-3)
