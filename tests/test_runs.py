"""Training through the public API and the command line: outputs, resuming and errors."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import optax
import pytest
from tensorboardX.proto import event_pb2

import resnets
from resnets.config import shipped
from resnets.data.readers.shards import TFRecordShard
from resnets.runs.checkpoints import Checkpoints
from resnets.runs.metric_writer import read_rows
from resnets.training import progress
from tests import reference
from tests.forked_command import ForkedCommand
from tests.run_fixtures import ONE_UNIT, draw_run_figures
from tests.support import (
    ROOT,
    assert_same_run,
    assert_trees_close,
    copy_rewound_run,
    load_last_checkpoint,
    make_random_model,
    make_tiny_config,
    make_tiny_flags,
    read_file_tree,
    start_command,
    wait_for_checkpoint,
    wait_for_exit,
    wait_for_success,
)

TWO_UNITS = ONE_UNIT | {"model__stages": (2,)}  # The second is scanned.


@pytest.fixture(scope="module")
@draw_run_figures()
def uninterrupted(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("uninterrupted")
    resnets.train(
        make_tiny_config(train__checkpoint_every=7, train__keep_steps=(3,)), run_directory
    )
    return run_directory


@pytest.fixture
def run(uninterrupted, tmp_path):
    return shutil.copytree(uninterrupted, tmp_path / "a run é")


def run_train_command(cli, run, **overrides):
    return cli(*make_tiny_flags(**overrides), f"--workdir={run}")


def test_finished_run_directory_has_all_outputs(run):
    assert Checkpoints(run / "checkpoints").list_steps() == [3, 21, 28, 30]
    rows, result = read_rows(run), json.loads((run / "result.json").read_text())
    assert [row["step"] for row in rows] == [4, 8, 12, 16, 20, 24, 28, 30]
    assert result["test_error"] == rows[-1]["test_error"]
    assert result["train_examples"] == 1437
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert len(list(run.glob("events.out.tfevents.*"))) == 1


def test_tensorboard_events_match_the_metric_log(run):
    (file,) = run.glob("events.out.tfevents.*")
    version, *events = map(event_pb2.Event.FromString, TFRecordShard(file).read_all())
    assert version.file_version == "brain.Event:2"
    logged = {
        e.step: {v.tag: v.simple_value for v in e.summary.value}["train_loss"] for e in events
    }
    assert logged == pytest.approx({row["step"]: row["train_loss"] for row in read_rows(run)})


def test_evaluation_counts_every_image_once(run, cli):
    trained = resnets.load(run)
    test = resnets.load_data(trained.config).test
    logits = np.array(trained(test.images))
    scores = json.loads(cli("evaluate", run, "--json", "--config.train.batch_size=50")[1])
    assert scores["test_examples"] == 360
    assert scores["test_error"] == pytest.approx(100 * (logits.argmax(1) != test.labels).mean())
    assert scores["test_loss"] == pytest.approx(reference.cross_entropy(logits, test.labels), 1e-5)
    assert scores["test_error"] == json.loads((run / "result.json").read_text())["test_error"]


def test_evaluation_with_batch_statistics_matches_the_reference(run):
    trained = resnets.load(run)
    test = resnets.load_data(trained.config).test
    params, images = reference.to_float64(
        (trained.variables["params"], trained.preprocess(test.images))
    )
    batches = np.split(images, [100, 200, 300])
    logits = np.concatenate([reference.resnet(trained.config.model, params, b, 1) for b in batches])
    scores = resnets.evaluate(run, {"eval.bn_statistics": "batch"})
    assert scores["test_loss"] == pytest.approx(reference.cross_entropy(logits, test.labels), 1e-4)


def test_evaluation_rejects_model_overrides(run, cli):
    status, _, err = cli("evaluate", run, "--config.model.ordering=original")
    assert status
    assert "model.ordering was fixed in training" in err


def test_resume_inside_a_log_window_is_bit_identical(run, uninterrupted, cli):
    """Step 21 is inside a log window, just before an epoch's end and inside the last epoch."""
    for name in "28", "30":
        shutil.rmtree(run / "checkpoints" / name)
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 31, "train_lo')
    status, out, _ = run_train_command(cli, run, train__keep_steps=(25,))
    assert status == 0
    assert "Resuming at step 21" in out
    assert_same_run(run, uninterrupted)
    assert len(list(run.glob("events.out.tfevents.*"))) == 1


def test_signals_preserve_progress_and_release_the_lock(tmp_path, cli):
    run, settings = tmp_path / "run", ONE_UNIT | {"train__steps": 500, "train__log_every": 50}
    checkpoints = Checkpoints(run / "checkpoints")
    for signal_number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL:
        saved_step = max(checkpoints.list_steps(), default=0)
        process = ForkedCommand(
            *make_tiny_flags(**settings), f"--workdir={run}", "--config.train.checkpoint_every=3"
        )
        try:
            wait_for_checkpoint(checkpoints, saved_step, process)
            status, _, err = run_train_command(cli, run, **settings)
            assert status
            assert "in use by another process" in err
        finally:
            process.send_signal(signal_number)
            output = wait_for_exit(process)
        assert process.returncode in (-signal_number, 128 + signal_number)
        assert "Traceback" not in output
        if signal_number != signal.SIGKILL:
            assert f"saved at step {checkpoints.list_steps()[-1]}" in output
    assert "Resuming" in run_train_command(cli, run, **settings)[1]
    run_train_command(cli, tmp_path / "uninterrupted", **settings)
    assert_same_run(run, tmp_path / "uninterrupted")


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete"])
def test_damaged_checkpoint_is_reported_and_skipped(damage, run, uninterrupted, cli):
    files = [file for file in (run / "checkpoints" / "30").rglob("*") if file.is_file()]
    largest_file = max(files, key=lambda file: file.stat().st_size)
    content = bytearray(largest_file.read_bytes())
    content[len(content) // 2] ^= 1
    largest_file.write_bytes(content[:100] if damage == "truncate" else content)
    if damage == "delete":
        largest_file.unlink()

    assert resnets.load(run).step == 28
    status, out, err = run_train_command(cli, run)
    assert status == 0
    assert f"{run / 'checkpoints' / '30'} is damaged" in err
    assert "Resuming at step 28" in out
    assert_same_run(run, uninterrupted)
    assert (run / "checkpoints" / "30.damaged").is_dir()


def test_checkpoint_without_orbax_commit_marker_restores(run, uninterrupted):
    (run / "checkpoints" / "30" / "commit_success.txt").unlink(missing_ok=True)
    assert_trees_close(load_last_checkpoint(run), load_last_checkpoint(uninterrupted))


def test_finished_run_is_not_retrained(run, cli):
    shutil.rmtree(run / "checkpoints")
    before = read_file_tree(run)
    assert "already finished" in run_train_command(cli, run)[1]
    assert read_file_tree(run) == before


def test_curves_path_is_printed_only_if_the_file_exists(run, cli):
    assert f"Curves: {run / 'curves.png'}" in run_train_command(cli, run)[1]
    (run / "curves.png").unlink()
    assert "Curves" not in run_train_command(cli, run)[1]


def test_directory_of_another_experiment_is_rejected_unmodified(run, cli):
    before = read_file_tree(run)
    status, _, err = run_train_command(cli, run, train__learning_rate=0.2)
    assert status
    assert "train.learning_rate: stored 0.1, requested 0.2" in err
    assert read_file_tree(run) == before


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl"])
def test_directory_of_another_program_is_rejected_unmodified(name, tmp_path, cli):
    (tmp_path / name).write_text('{"foreign": 1}')
    status, _, err = run_train_command(cli, tmp_path)
    assert status
    assert name in err
    assert read_file_tree(tmp_path) == {tmp_path / name: b'{"foreign": 1}'}


def test_default_directory_depends_on_the_identity(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = resnets.train(make_tiny_config())
    assert first["workdir"].startswith("runs/quickstart-")
    assert (
        resnets.train(make_tiny_config(train__log_every=9, speed__unroll=1, model__unit="basic"))
        == first
    )
    reseeded = resnets.train(make_tiny_config(seed=1))
    assert reseeded["workdir"] != first["workdir"]
    assert reseeded["train_loss"] != first["train_loss"]


def test_divergence_stops_the_run_and_saves_only_finite_weights(tmp_path, cli):
    settings = ONE_UNIT | {"train__learning_rate": 1e6, "train__checkpoint_every": 1}
    status, _, err = run_train_command(cli, tmp_path, **settings)
    assert status == 1
    assert "diverged" in err
    assert not (tmp_path / "result.json").exists()
    saved = load_last_checkpoint(tmp_path)
    assert f"checkpoint at step {saved['step']} is intact" in err
    assert np.isfinite(saved["params"]["stem"]["conv"]["kernel"]).all()


@draw_run_figures()
def test_immediately_diverged_run_records_initial_gradients(tmp_path):
    network = ONE_UNIT | {"model__stages": (2, 1)}  # One unit is scanned, and one widens.
    config = make_tiny_config(**network, train__learning_rate=1e12, train__record_gradients=True)
    for _ in range(2):  # The second attempt must not log step 0 twice.
        with pytest.raises(resnets.ResnetsError, match="diverged"):
            resnets.train(config, tmp_path)
    (row,) = read_rows(tmp_path)
    assert row["step"] == 0
    expected = [unit["gradient_norm"] for unit in resnets.gradient_flow(config)["units"]]
    np.testing.assert_allclose(row["gradients"]["gradient_norm"], expected, rtol=2e-3)
    assert (tmp_path / "gradients.png").exists()


@pytest.fixture(scope="module")
def custom_run(tmp_path_factory):
    """The config and result of a run with a custom optimiser, ZCA and a validation split."""
    settings = {"data__validation": True, "data__normalize": "gcn_zca"}
    config = make_tiny_config(**ONE_UNIT, **settings, train__optimizer=lambda _: optax.sgd(0.4))
    return config, resnets.train(config, tmp_path_factory.mktemp("custom"))


def test_learning_rate_is_not_logged_for_a_custom_optimizer(uninterrupted, custom_run):
    assert all(row["learning_rate"] > 0 for row in read_rows(uninterrupted))
    rows = read_rows(Path(custom_run[1]["workdir"]))
    assert {"learning_rate" in row for row in rows} == {False}


def test_validation_split_is_held_out_and_reported(custom_run):
    config, result = custom_run
    assert (result["train_examples"], result["validation_examples"]) == (1294, 143)
    assert resnets.evaluate(result["workdir"])["validation_loss"] == result["validation_loss"]
    rows = resnets.load_data(config).train.images.reshape(1294, -1).astype(float)
    rows -= rows.mean(1, keepdims=True)
    mean = (55 * rows / np.linalg.norm(rows, axis=1, keepdims=True)).mean(0)
    np.testing.assert_allclose(resnets.load(result["workdir"]).normalizer.mean, mean, atol=1e-5)


def test_format_1_run_directory_evaluates_and_resumes(tmp_path, cli):
    """Never regenerate this directory. Its run stopped after step 20 of 30."""
    run = shutil.copytree(ROOT / "tests" / "run_format_1", tmp_path / "run")
    expected = json.loads((ROOT / "tests" / "run_format_1.json").read_text())
    assert_trees_close(resnets.evaluate(run)["test_loss"], expected["test_loss_at_20"], 1e-4)
    status, out, _ = cli(*expected["command"], f"--workdir={run}")
    assert status == 0
    assert "Resuming at step 20" in out
    result = json.loads((run / "result.json").read_text())
    for name in "test_loss", "train_loss":
        assert result[name] == pytest.approx(expected[name], rel=1e-3)
    assert [row["step"] for row in read_rows(run)] == [8, 16, 24, 30]

    stored, branch, repeat = ROOT / "tests" / "run_format_1", tmp_path / "a", tmp_path / "b"
    resnets.train(resnets.load_config(stored, {"train.resume_from": stored}), branch)
    assert_same_run(branch, run)
    # A new run reproduces the stored losses, so its initial weights are the stored run's.
    resnets.train(stored, repeat)
    assert read_rows(repeat)[0] == pytest.approx(read_rows(stored)[0], rel=1e-4)
    assert_trees_close(*(resnets.load(r, step=0).variables for r in (stored, repeat)), 1e-6)


def test_quickstart_reaches_three_percent_error(tmp_path):
    arguments = "--config=configs/quickstart.py", f"--workdir={tmp_path}"
    out = wait_for_success(start_command(*arguments, XLA_FLAGS=""))
    assert out.startswith("ResNet-14 (full_preact, basic units, pad widening) on digits, cpu\n")
    assert "\nstep 800/800: loss" in out
    assert str(tmp_path / "curves.png") in out
    assert json.loads((tmp_path / "result.json").read_text())["test_error"] <= 3


def test_long_cpu_run_prints_a_duration_estimate(capsys):
    bar = progress.Progress(0, 64_000, 128)
    for step in 1, 2:
        bar.update(step, 1.125, {"train_loss": 2.0, "train_error": 90.0})
    assert "needs about 20.0 h" in capsys.readouterr().out


def test_new_shortcut_keeps_the_other_parent_weights(tmp_path, capsys):
    run = make_random_model(make_tiny_config(**TWO_UNITS)).save(tmp_path / "parent")
    settings = TWO_UNITS | {"train__init_from": run, "train__learning_rate": 0, "train__steps": 1}
    resnets.train(make_tiny_config(model__shortcut="shortcut_gate", **settings), tmp_path / "gated")
    assert f"Starting from {run}, with a new shortcut" in capsys.readouterr().out
    params = load_last_checkpoint(tmp_path / "gated")["params"]
    for unit in params["stage1"]["first"], params["stage1"]["rest"]:
        assert (unit.pop("shortcut")["gate"]["bias"] == -6).all()
    assert_trees_close(params, load_last_checkpoint(run)["params"])


def test_python_api_accepts_a_config_name(tmp_path):
    assert resnets.summary("quickstart") == resnets.summary(resnets.load_config("quickstart"))
    assert len(resnets.load_data("quickstart").test) == 360
    assert len(resnets.export("cifar_caffe", "caffe", tmp_path)) == 4


def test_export_rejects_a_directory_with_other_weights(run, tmp_path):
    resnets.export(run, "caffe", out := tmp_path / "out")
    before = read_file_tree(out)
    with pytest.raises(resnets.ResnetsError, match="another export's weights"):
        resnets.export("cifar_caffe", "caffe", out)
    assert read_file_tree(out) == before


def test_loading_a_parent_directory_suggests_a_run(run):
    with pytest.raises(resnets.ResnetsError, match=f"It holds runs, such as {run}"):
        resnets.load(run.parent)


@pytest.fixture
def child_run(run, tmp_path, monkeypatch):
    """The config and default directory of a run that starts from a shipped parent."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shipped, "PRETRAINED", tmp_path / "pretrained")
    shutil.copytree(run, shipped.PRETRAINED / "parent")
    config = make_tiny_config(train__init_from="parent", train__checkpoint_every=10)
    return config, Path(resnets.train(config)["workdir"])


def test_run_resumes_after_its_shipped_parent_is_replaced(child_run, tmp_path):
    config, run_directory = child_run
    uninterrupted = run_directory.rename(tmp_path / "uninterrupted")
    copy_rewound_run(uninterrupted, run_directory, 20)
    shutil.rmtree(shipped.PRETRAINED / "parent")
    shutil.copytree(uninterrupted, shipped.PRETRAINED / "parent")
    assert resnets.train(config)["workdir"] == str(run_directory)
    assert_same_run(run_directory, uninterrupted)
    assert resnets.train(config, "new")["train_loss"] != resnets.train(config)["train_loss"]


def test_new_run_does_not_reuse_the_lineage_of_another_run(child_run):
    config, run_directory = child_run
    run_directory.rename(run_directory.with_name(f"{config.name}-renamed"))
    shutil.rmtree(shipped.PRETRAINED / "parent" / "checkpoints")
    with pytest.raises(resnets.ResnetsError, match="no valid checkpoint"):
        resnets.train(config)
