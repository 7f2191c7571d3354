"""`resnets list` and `load_runs`, on run directories whose results are written by the tests."""

import csv
import json
import os
import subprocess
import sys

import pytest

import resnets
from resnets.config.schema import SETTINGS
from resnets.runs import json_io, locks
from tests.stored_runs import write_run
from tests.support import ROOT, TIMEOUT_SECONDS, read_file_tree


def edit_config(run, **changes):
    for path in run.glob("config*.json"):
        json_io.write(path, json_io.read(path) | changes)


@pytest.fixture
def runs_directory(tmp_path):
    write_run(tmp_path / "done", 4.0, scores={"sharpness": 3.0, "state": 1.0})
    write_run(tmp_path / "more" / "diverged", None, seed=1, **{"model.depth": 8})
    write_run(tmp_path / "=stopped\x1b[2J", 5.0, **{"train.steps": 900})
    (tmp_path / "=stopped\x1b[2J" / "result.json").unlink()
    edit_config(tmp_path / "done", date="2027-01-01T23:00:00+09:00", command="resnets --config=a")
    edit_config(tmp_path / "more" / "diverged", date="2027-01-01T15:00:00+00:00")
    edit_config(tmp_path / "=stopped\x1b[2J", date=None)  # As release 0.5.0 stored it.
    os.utime(tmp_path / "=stopped\x1b[2J" / "config.json", (0, 1.8e9))
    return tmp_path


def test_records_are_flat_and_ordered_by_date(runs_directory):
    before = read_file_tree(runs_directory)
    runs = resnets.load_runs(runs_directory)
    names = "date", "state", "step", "test_error", "sharpness", "model.depth"
    assert [tuple(run[name] for name in names) for run in runs] == [
        ("2027-01-01T14:00:00+00:00", "done", 800, 4.0, 3.0, 14),
        ("2027-01-01T15:00:00+00:00", "diverged", 0, None, None, 8),
        ("2027-01-15T08:00:00+00:00", "stopped", 800, None, None, 14),
    ]
    assert (runs[0]["seconds"], runs[0]["command"]) == (40, "resnets --config=a")
    assert all(run.keys() == runs[0].keys() >= SETTINGS.keys() for run in runs)
    assert len({tuple(run.values()) for run in runs}) == 3  # pandas groups only hashable values.
    assert read_file_tree(runs_directory) == before
    with locks.try_lock(runs_directory / "=stopped\x1b[2J" / ".lock"):
        assert resnets.load_runs(runs_directory)[2]["state"] == "running"


def test_logged_steps_are_records(runs_directory, cli):
    with (runs_directory / "done" / "metrics.jsonl").open("a") as log:
        log.write(json_io.dumps({"step": 900, "train_loss": 0.5, "gradients": {"norm": [1]}}))
    steps = resnets.load_runs(runs_directory, steps=True)
    assert [(row["step"], row["test_error"], row["train.steps"]) for row in steps] == [
        (800, 4.0, 800),
        (900, None, 800),
        (800, 5.0, 900),
    ]
    assert "gradients" not in steps[1]
    lines = csv.DictReader(cli("list", runs_directory, "--steps")[1].splitlines())
    assert [line["train_loss"] for line in lines] == ["0.04", "0.5", "0.05"]


def test_table_shows_the_differing_settings(runs_directory, cli, monkeypatch):
    monkeypatch.chdir(runs_directory)
    status, out, err = cli("list", ".")
    assert (status, err) == (0, "")
    heading, done, diverged, stopped = map(str.split, out.splitlines())
    assert heading == ["path", "date", "state", "test_error", "seed", "depth", "steps"]
    assert (done[0], done[3:]) == ("done", ["done", "4.00", "0", "14", "800"])
    assert diverged[3:] == ["diverged", "1", "8", "800"]
    assert (stopped[0], stopped[3:6]) == (r"=stopped\x1b[2J", ["stopped", "at", "800/900"])
    assert cli("list", ".", "--csv")[1].splitlines()[3].startswith("'=stopped")
    assert json.loads(cli("list", ".", "--json")[1])[0]["path"] == "done"


def test_many_differences_are_shown_against_the_commonest_values(cli):
    out = cli("list", ROOT / "results" / "reduced")[1]
    (line,) = (line for line in out.splitlines() if "no-shortcut-14-layers-b6080da1/seed1" in line)
    assert line.endswith("39.39         seed 1, depth 14, shortcut none")
    assert "Unless shown: seed 0, depth 32, ordering original, shortcut identity" in out


@pytest.mark.parametrize(
    ("name", "content", "state"),
    [
        ("config.json", b'{"model_type": "resnet"}', None),
        ("config.json", b"[1]", None),
        ("config.json", b"\xff\xfe", None),
        ("config.json", None, None),
        ("result.json", b'{"accuracy": 0.9}', "damaged"),
        ("result.json", b'{"test_error": 4', "damaged"),
    ],
)
def test_damaged_or_foreign_directory_is_named(name, content, state, tmp_path, capsys):
    write_run(tmp_path / "a", 4.0)
    write_run(tmp_path / "b", 5.0, seed=1)
    (tmp_path / "b" / "config.backup.json").unlink()
    (tmp_path / "b" / name).unlink()
    if content:
        (tmp_path / "b" / name).write_bytes(content)
    found = [(run["state"], run["test_error"]) for run in resnets.load_runs(tmp_path)]
    assert found == [("done", 4.0), *([(state, None)] if state else [])]
    assert str(tmp_path / "b") in capsys.readouterr().err
    assert resnets.report(tmp_path)["skipped"] == [str(tmp_path / "b")]


def test_links_are_followed_once_and_never_upwards(tmp_path):
    write_run(tmp_path / "linked", 4.0)
    write_run(tmp_path / "outside", 5.0, seed=1)
    (root := tmp_path / "paper").mkdir()
    for name, target in {"a": "../linked", "b": "../linked", "up": "..", "loop": "."}.items():
        (root / name).symlink_to(target)
    write_run(root / "real", 6.0, seed=2)
    (root / "best").symlink_to("real")
    assert {run["path"] for run in resnets.load_runs(root)} == {str(root / "a"), str(root / "real")}
    assert len(resnets.load_runs(root)) == 2


def test_missing_directory_is_an_error_and_an_empty_one_is_not(tmp_path, cli):
    assert cli("list", tmp_path / "absent")[0] == 1
    assert cli("list", tmp_path)[:2] == (0, f"{tmp_path} has no runs.\n")


def test_listing_imports_neither_jax_nor_matplotlib():
    code = (
        "import sys; from resnets.main import main; assert not main(['list', 'results']); "
        "assert not {'jax', 'matplotlib'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, timeout=TIMEOUT_SECONDS)
