"""Studies: planning, sharing and resuming runs, and rejecting invalid requests."""

import json
import re
import shutil
import signal
from unittest import mock

import jax
import numpy as np
import pytest

import resnets
from resnets import build
from resnets.config.shipped import STUDIES, list_shipped_names
from resnets.runs import json_io
from resnets.runs.checkpoints import Checkpoints
from resnets.runs.metric_writer import read_rows
from resnets.studies import runner
from resnets.studies.planner import make_plan
from tests.forked_command import ForkedCommand
from tests.support import (
    assert_same_run,
    read_file_tree,
    wait_for_exit,
    wait_for_success,
    wait_until,
    write_classes,
)

SMALL = {"model.stages": (1,), "model.unit": "single", "model.width": 0.25, "train.steps": 40}
STUDY = f"""
from resnets import Row, Shortcut, Study

class Halved(Shortcut):
    def __call__(self, skip, branch, unit):
        return skip / 2 + branch

def get_study():
    rows = [
        Row("identity", {{}}, 1.5),
        Row("halved", {{"model.shortcut": Halved()}}, "fail"),
        Row("searched", search={{"train.learning_rate": [1e9, 0.1]}}),
        Row("too fast", {{"train.learning_rate": 1e9}}),
        Row("batch statistics", evaluate={{"eval.bn_statistics": "batch"}}),
    ]
    return Study("quickstart", rows, seeds=2, overrides={SMALL})
"""


@pytest.fixture(scope="module", autouse=True)
def skip_figures():
    """Drawing takes longer than these runs' training. test_reports.py checks the figures."""
    with mock.patch("resnets.studies.reporting.Report.figure") as figure:
        figure.return_value.render.return_value = b""
        yield


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    (root / "custom.py").write_text(STUDY)
    return root / "custom.py", root / "done", resnets.study(root / "custom.py", root / "done")


@pytest.fixture
def study_copy(finished_study, tmp_path):
    return finished_study[0], shutil.copytree(finished_study[1], tmp_path / "a study")


def index_rows(report):
    return {row["name"]: row for row in report["rows"]}


def glob_one(directory, pattern):
    (path,) = directory.glob(pattern)
    return path


def snapshot_runs(directory):
    return {
        path: content
        for path, content in read_file_tree(directory).items()
        if path.parent != directory
    }


def test_row_run_equals_a_plain_run_of_its_settings(finished_study, tmp_path):
    _, directory, report = finished_study
    result = resnets.train(resnets.load_config("quickstart", SMALL | {"seed": 1}), tmp_path)
    assert_same_run(glob_one(directory, "identity-*/seed1"), tmp_path)
    assert index_rows(report)["identity"]["runs"][1]["test_error"] == result["test_error"]
    assert report["comparable"]


def test_divergence_is_a_result(finished_study):
    row = index_rows(finished_study[2])["too fast"]
    assert (row["median"], row["mean"], row["difference"]) == (None, None, None)
    assert "2/2 diverged" in finished_study[2].table()


def test_search_selects_by_validation_error(study_copy):
    _, directory = study_copy
    rows = index_rows(resnets.report(directory))
    assert rows["searched"]["chosen"] == "learning_rate 0.1"
    assert rows["searched"]["runs"] == rows["identity"]["runs"]  # Equal settings share their runs.

    # The other trial now has the worse test error and the better validation error.
    result = json_io.read(glob_one(directory, "searched*0.1-*/seed0/result.json"))
    other = glob_one(directory, "searched*1000*/seed0")
    json_io.write(other / "result.json", result | {"validation_error": 0.0, "test_error": 100.0})
    assert (
        index_rows(resnets.report(directory))["searched"]["chosen"] == "learning_rate 1000000000.0"
    )


def test_evaluation_only_row_shares_the_run(finished_study):
    _, directory, report = finished_study
    run = index_rows(report)["batch statistics"]["runs"][0]
    assert run["workdir"] == str(glob_one(directory, "identity-*/seed0"))
    rescored = resnets.evaluate(run["workdir"], {"eval.bn_statistics": "batch"})
    assert run["test_error"] == rescored["test_error"]


def test_study_file_supplies_custom_parts(finished_study):
    file, directory, report = finished_study
    scores = resnets.evaluate(glob_one(directory, "halved-*/seed0"), config=file)
    assert scores["test_error"] == index_rows(report)["halved"]["runs"][0]["test_error"]


def test_more_seeds_repeat_and_compile_nothing(study_copy, cli, caplog):
    file, directory = study_copy
    resnets.study(file, directory, seeds=3, rows=["identity"])
    before = snapshot_runs(directory)
    with jax.log_compiles():
        status, out, _ = cli(
            "study", file, "--workdir", directory, "--seeds=4", "--rows=iden", "--json"
        )
    assert status == 0
    assert "Compiling" not in caplog.text
    assert before.items() < snapshot_runs(directory).items()
    rows = index_rows(json.loads(out))
    assert [run["state"] for run in rows["identity"]["runs"]] == ["done"] * 4
    assert [run["state"] for run in rows["halved"]["runs"]] == ["done"] * 2 + ["waiting"] * 2


def test_crash_is_reported_and_retried(study_copy, cli, monkeypatch):
    file, directory = study_copy
    for run in directory.glob("[hi]*/seed0"):
        shutil.rmtree(run)

    def train_or_crash(config, *arguments, **options):
        if config.model.shortcut == "identity":
            raise ZeroDivisionError
        return resnets.train(config, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(runner, "train", train_or_crash)
        status, out, err = cli("study", file, f"--workdir={directory}")
    assert status == 1
    assert [line for line in out.splitlines() if line.startswith("Run ")] == [
        "Run 1 of 3: identity, seed 0",  # "searched" shares it.
        "Run 2 of 3: halved, seed 0",
        "Run 3 of 3: batch statistics, seed 0",
    ]
    assert "identity, seed 0: ZeroDivisionError" in err
    rows = index_rows(report := resnets.report(directory))
    assert [run["state"] for run in rows["identity"]["runs"]] == ["crashed", "done"]
    assert rows["identity"]["median"] == rows["identity"]["runs"][1]["test_error"]
    assert [run["state"] for run in rows["halved"]["runs"]] == ["done", "done"]
    assert "1/2 crashed" in report.table()
    assert "crashed" not in resnets.study(file, directory).table()


def wait_until_training(worker):
    wait_until(lambda: re.search("^(Training|Resuming)", worker.read_output(), re.M), worker)


def test_workers_share_a_study_and_resume_stopped_runs(finished_study, tmp_path):
    file, uninterrupted, _ = finished_study
    arguments = "study", file, f"--workdir={tmp_path}", "--rows=identity", "--seeds=4"
    for signal_number, state in (signal.SIGKILL, "crashed"), (signal.SIGTERM, "stopped"):
        worker = ForkedCommand(*arguments)
        try:
            wait_until_training(worker)
            worker.send_signal(signal.SIGSTOP)
            assert resnets.report(tmp_path)["rows"][0]["runs"][0]["state"] == "running"
        finally:
            worker.send_signal(signal_number)
            worker.send_signal(signal.SIGCONT)
            wait_for_exit(worker)
        assert resnets.report(tmp_path)["rows"][0]["runs"][0]["state"] == state
    output = "".join(map(wait_for_success, [ForkedCommand(*arguments), ForkedCommand(*arguments)]))
    assert [output.count(f"identity, seed {seed}\n") for seed in range(4)] == [1] * 4
    for seed in "seed0", "seed1":
        assert_same_run(
            *(glob_one(root, f"identity-*/{seed}") for root in (tmp_path, uninterrupted))
        )


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.train.learning_rate=0.2", "sweeps train.learning_rate"),
        ("--config.model.shortcut=none", "sweeps model.shortcut"),
        ("--config.seed=1", "Use --seeds=N"),
        ("--config.model.depth=6", "Row 'identity': model.depth=6 would have no effect"),
        ("--config.train.weight_decay=0", "never pooled"),
        ("--config.train.steps=300", "train.steps: stored not overridden, requested 300"),
        ("--budget=0.5", "the budget"),
        ("--budget=nan", "above 0 and at most 1"),
        ("--seeds=0", "from 1 to"),
        ("--rows=nope", "No row has 'nope'"),
    ],
)
def test_invalid_request_leaves_the_directory_unmodified(flag, message, finished_study, cli):
    file, directory, _ = finished_study
    before = read_file_tree(directory)
    status, _, err = cli("study", file, f"--workdir={directory}", flag)
    assert status
    assert message in err
    assert read_file_tree(directory) == before


def test_runs_on_other_images_are_rejected(study_copy, cli):
    file, directory = study_copy
    settings = glob_one(directory, "halved-*/seed1/config.json")
    json_io.write(settings, json_io.read(settings) | {"data_fingerprint": "other"})
    status, _, err = cli("study", file, f"--workdir={directory}")
    assert status == 1
    assert "trained on other images" in err


def test_dry_run_times_a_deep_network_without_relus():
    deep = SMALL | {"model.stages": (90,), "model.activation": "elu", "model.ordering": "original"}
    deep["speed.unroll"] = 1  # A rolled loop compiles faster.
    assert resnets.estimate_study(resnets.Study("quickstart", [deep]))["hours"] > 0


def test_edited_row_is_not_pooled_with_its_old_runs(study_copy, tmp_path):
    _, directory = study_copy
    edited = STUDY.replace('"identity", {}', '"identity", {"train.steps": 20}')
    (tmp_path / "custom.py").write_text(
        edited.replace('Row("searched"', "#").replace('Row("batch', "#")
    )
    rows = resnets.study(tmp_path / "custom.py", directory, seeds=1)["rows"]
    assert [len(row["runs"]) for row in rows[:3]] == [1, 2, 2]
    assert sorted(len(row["runs"]) for row in rows[3:]) == [1, 1, 2]  # Two trials, and the old row.
    assert len({row["name"] for row in rows}) == 6


def test_budget_shortens_schedules_and_is_reported(tmp_path):
    rows = resnets.grid({"train.steps": [80]})
    definition = resnets.Study("quickstart", rows, seeds=1, overrides=SMALL)
    report = resnets.study(
        definition, tmp_path, budget=0.5, overrides={"train.precision": "float32"}
    )
    assert json_io.read(glob_one(tmp_path, "steps-80-*/seed0/result.json"))["steps"] == 40
    assert "0.5 of their length; train.precision is float32" in report.table()
    for suffix in "md", "csv", "tex":
        assert "not comparable" in (tmp_path / f"report.{suffix}").read_text()


def test_dry_run_lists_pending_runs_and_writes_nothing(study_copy, cli, monkeypatch):
    file, directory = study_copy
    monkeypatch.setattr("resnets.studies.gpu_workers.list_gpus", lambda: jax.devices()[:1] * 2)
    before = read_file_tree(directory)
    arguments = "study", file, f"--workdir={directory}", "--dry-run", "--seeds=3", "--json"
    estimate = json.loads(cli(*arguments)[1])
    runs = estimate["runs"]
    assert 3600 * estimate["hours"] == pytest.approx(sum(run["seconds"] for run in runs) / 2)
    pending = [run["name"] for run in runs if run["seconds"] > 0]
    assert pending == ["identity, seed 2", "halved, seed 2", "too fast, seed 2"]
    assert len(runs) == 11
    assert read_file_tree(directory) == before


def get_run_directories(report):
    return [run["workdir"] for row in report["rows"] for run in row["runs"]]


def test_search_has_no_winner_if_every_trial_diverges(tmp_path):
    row = resnets.Row("divergent", search={"train.learning_rate": np.array([1e9, 1e10])})
    definition = resnets.Study("quickstart", [row], overrides=SMALL)
    report = resnets.study(definition, tmp_path)
    assert (report["rows"][0]["chosen"], report["rows"][0]["runs"]) == (None, [])
    assert "no winner" in report.table()
    assert "by validation error" not in report.table()
    assert len(list(tmp_path.glob("*/seed*"))) == 2
    assert resnets.estimate_study(definition, tmp_path)["hours"] == 0


def test_rows_that_differ_only_in_their_data_directory_get_separate_runs(tmp_path):
    for seed, name in enumerate("ab"):
        write_classes(tmp_path / name, {"cat": 10, "dog": 10}, seed)
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    overrides = SMALL | {"data.name": "folder", "data.size": 8, "train.batch_size": 4}
    rows = [resnets.Row(name, {"data.dir": tmp_path / name}) for name in ("a", "b", "copy")]
    definition = resnets.Study("quickstart", rows, seeds=1, overrides=overrides)
    directory = tmp_path / "study"

    # A worker that never read b's data must keep the key that another worker resolved for it.
    first_worker = make_plan(definition, directory, None, 1.0, None, ["a"])
    second_worker = make_plan(definition, directory, None, 1.0, None, ["b"])
    for plan in second_worker, first_worker:
        plan.directory.write_manifest(plan.manifest)
    assert plan.directory.read_manifest().rows[:2] == [
        *first_worker.selected_rows,
        *second_worker.selected_rows,
    ]

    report = resnets.study(definition, directory)
    on_a, on_b, on_copy = get_run_directories(report)
    assert on_a == on_copy != on_b
    assert resnets.load(on_b).config.data.dir == str(tmp_path / "b")
    assert "Row 'b' differs from 'a' in data folder in b vs folder in a." in report["notes"]
    assert get_run_directories(resnets.study(definition, directory, rows=["b"]))[0] == on_a


def test_retrained_parent_gives_new_runs_and_deleted_parent_does_not(finished_study, tmp_path):
    parent, directory = tmp_path / "parent", tmp_path / "study"
    rows = [resnets.Row("tuned", {"train.init_from": parent})]
    definition = resnets.Study("quickstart", rows, seeds=1, overrides=SMALL)
    with pytest.raises(resnets.ResnetsError, match="Row 'tuned'.*parent"):
        resnets.study(definition, directory)

    shutil.copytree(glob_one(finished_study[1], "identity-*/seed0"), parent)
    (first_run,) = get_run_directories(resnets.study(definition, directory))
    shutil.rmtree(parent)
    shutil.copytree(glob_one(finished_study[1], "identity-*/seed1"), parent)
    report = resnets.study(definition, directory)
    second_run, superseded_run = get_run_directories(report)
    assert second_run != first_run == superseded_run
    assert report["rows"][0]["runs"][0]["state"] == "done"
    assert report["rows"][1]["name"].startswith("in no row: parent parent at step 40")

    shutil.rmtree(parent)
    assert get_run_directories(resnets.study(definition, directory)) == [second_run, first_run]


def test_row_resumes_a_checkpoint_and_outlives_it(finished_study, tmp_path):
    parent = shutil.copytree(glob_one(finished_study[1], "identity-*/seed0"), tmp_path / "parent")
    rows = [resnets.Row("longer", {"train.resume_from": f"{parent}@40", "train.steps": 44})]
    definition = resnets.Study("quickstart", rows, seeds=2, overrides=SMALL)
    (row,) = resnets.study(definition, tmp_path / "study")["rows"]
    assert (row["count"], row["parent"], row["total_steps"]) == (2, str(parent), 44)
    shutil.rmtree(parent)
    assert resnets.study(definition, tmp_path / "study")["rows"] == [row]


def test_numpy_values_and_missing_published_figures_are_accepted(tmp_path):
    choices = {"model.depth": [np.int64(8)], "train.learning_rate": np.array([0.5], np.float32)}
    rows = [
        *resnets.grid(choices),
        resnets.Row("a", {}, np.nan),
        resnets.Row("b", {}, np.float32(2)),
    ]
    definition = resnets.Study(
        "quickstart", rows, overrides={"train.batch_size": 1437}, per_epoch=True
    )
    plan = make_plan(definition, tmp_path, 1, 1, None, None, dry_run=True)
    assert [(row.name, row.published) for row in plan.manifest.rows] == [
        ("depth 8, learning_rate 0.5", None),
        ("a", None),
        ("b", 2.0),
    ]
    # A batch is the whole training set, so every step ends an epoch.
    assert {config.train.eval_every for config in plan.experiments.values()} == {1}
    with pytest.raises(resnets.ResnetsError, match="4096 exceeds 1,437 training images"):
        make_plan(definition, tmp_path, 1, 1, {"train.batch_size": 4096}, None, dry_run=True)


def test_runs_are_found_by_identity_under_any_key(study_copy):
    """Release 0.4.0 computed keys without the data's fingerprint."""
    file, directory = study_copy
    manifest = (directory / "study.json").read_text()
    for index, path in enumerate(sorted(directory.glob("*-*/"))):
        slug, _, key = path.name.rpartition("-")
        path.rename(directory / f"{slug}-{index:08}")
        manifest = manifest.replace(key, f"{index:08}")
    content = json.loads(manifest)
    del content["checksum"]
    for row in content["study"]["rows"]:
        for candidate in row["candidates"]:
            del candidate["provisional_key"]
    (directory / "study.json").write_text(json.dumps(content))
    before, expected_rows = snapshot_runs(directory), resnets.report(directory)["rows"]
    assert resnets.study(file, directory, rows=["halved"])["rows"] == expected_rows
    assert resnets.study(file, directory)["rows"] == expected_rows
    assert snapshot_runs(directory) == before


CONFIG_WITH_HELPER = """
import resnets

class Weighted(resnets.Shortcut):
    def __call__(self, skip, branch, unit):
        import helper
        return helper.FACTOR * skip + branch

def get_config():
    return resnets.load_config("quickstart", {"model.shortcut": Weighted()})
"""


def test_parts_with_one_name_keep_separate_runs_under_source_digests(tmp_path):
    for name, factor in ("a", 0.5), ("b", 0.25):
        (tmp_path / name).mkdir()
        (tmp_path / name / "c.py").write_text(CONFIG_WITH_HELPER)
        (tmp_path / name / "helper.py").write_text(f"FACTOR = {factor}")

    def run_study(row_names, seeds=1):
        rows = [resnets.Row(name, config=tmp_path / name[0] / "c.py") for name in row_names]
        definition = resnets.Study("quickstart", rows, overrides=SMALL)
        return resnets.study(definition, tmp_path / "study", seeds)

    def store_source_digests():
        """Rewrites each part's record in the format of release 0.4.0."""
        for path in (tmp_path / "study").glob("*/seed*/config*.json"):
            content = json_io.read(path)
            record = {"part": "Weighted", "arguments": {}, "digest": path.parts[-3][-8:]}
            content["settings"]["model"]["shortcut"] = record
            json_io.write(path, content)

    report = run_study(["a", "b"])
    run_a, run_b = get_run_directories(report)
    assert report["rows"][0]["train_loss"] != report["rows"][1]["train_loss"]
    assert "shortcut Weighted() #" in report["rows"][1]["differs_in"]

    store_source_digests()
    assert get_run_directories(run_study(["b, renamed", "a, renamed"])) == [run_b, run_a]

    store_source_digests()
    (tmp_path / "b" / "helper.py").write_text("FACTOR = 0.75")
    continued, edited, superseded = run_study(["a", "b, renamed"], seeds=2)["rows"]
    assert [run["state"] for run in continued["runs"]] == ["done", "done"]
    assert continued["runs"][0]["workdir"] == run_a
    assert edited["runs"][0]["workdir"] != run_b == superseded["runs"][0]["workdir"]


def test_shared_run_writes_the_outputs_of_every_row(tmp_path, capsys):
    def count_steps(trained, row):
        return {"half_step": row["step"] / 2}

    rows = [
        resnets.Row("plain", {"train.keep_steps": (10,)}),
        resnets.Row(
            "gradients", {"train.record_gradients": True, "train.callbacks": [count_steps]}
        ),
        resnets.Row("checkpoints", {"train.keep_steps": (5,), "train.eval_every": 20}),
    ]
    definition = resnets.Study("quickstart", rows, seeds=1, overrides=SMALL)
    resnets.study(definition, tmp_path, rows=["plain", "gradients"])  # The third row also counts.
    run = glob_one(tmp_path, "*/seed*")
    assert get_run_directories(resnets.study(definition, tmp_path)) == [str(run)] * 3
    assert Checkpoints(run / "checkpoints").list_steps() == [5, 10, 40]
    assert "gradients" in read_rows(run)[0]
    assert [row["step"] for row in read_rows(run) if "test_error" in row] == [0, 20, 40]
    assert resnets.report(tmp_path, metric="half_step")["rows"][0]["mean"] == 20
    assert "has no" not in capsys.readouterr().err


def test_study_opens_its_data_once(study_copy, monkeypatch):
    open_dataset = mock.Mock(wraps=build.open_dataset)
    monkeypatch.setattr(build, "open_dataset", open_dataset)
    report = resnets.study(*study_copy, seeds=4, rows=["identity"])
    assert [run["state"] for run in report["rows"][0]["runs"]] == ["done"] * 4
    validation_flags = [call.args[0].data.validation for call in open_dataset.call_args_list]
    assert validation_flags == [False, True]  # The stored trials are checked on the second.


def test_finished_study_warns_of_missing_outputs(study_copy, capsys):
    resnets.study(*study_copy, overrides={"train.record_gradients": True}, rows=["identity"])
    assert "has no recorded gradients" in capsys.readouterr().err


def test_study_preserves_its_result_and_user_files(study_copy, capsys):
    file, directory = study_copy
    (directory / "report.tex").write_text("My thesis")
    assert index_rows(resnets.study(file, directory))["identity"]["median"] is not None
    assert "report.tex exists" in capsys.readouterr().err
    assert (directory / "report.tex").read_text() == "My thesis"

    (directory / "study.json").write_text('["my notes"]')
    with pytest.raises(resnets.ResnetsError, match="study.json is another program's"):
        resnets.study(file, directory)
    assert (directory / "study.json").read_text() == '["my notes"]'


@pytest.mark.parametrize("name", ["../../escaped", "/absolute", "..", "*"])
def test_row_name_cannot_escape_the_directory(name, tmp_path):
    plan = make_plan(resnets.Study("quickstart", [resnets.Row(name)]), tmp_path, 1, 1, None, None)
    (job,) = plan.list_jobs()
    assert plan.directory.find_run_path(job).resolve().parent.parent == tmp_path.resolve()


@pytest.mark.parametrize("name", list_shipped_names(STUDIES))
def test_shipped_study_describes_distinct_networks(name):
    plan = make_plan(name, None, None, 1.0, None, None, dry_run=True)
    scorings = {(row.candidates[0].key, repr(row.evaluate)) for row in plan.selected_rows}
    assert len(scorings) == len(plan.selected_rows)
    for config in plan.experiments.values():
        assert resnets.build_model(config).description.title
