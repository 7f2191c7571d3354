"""Writes run and study directories with given results, without training."""

import resnets
from resnets.config import identity
from resnets.config.resolver import resolve
from resnets.runs import json_io
from resnets.runs.run_directory import RunDirectory, RunRecord
from resnets.studies.planner import make_plan


def write_run(
    path, error, precision="float32", config=None, data="data", parent=None, scores=(), **settings
):
    """Writes a finished run. `error` is None for a run that diverged."""
    config = config or resolve(resnets.load_config("quickstart", settings))
    directory = RunDirectory(path)
    record = RunRecord(identity.serialize_settings(config), data, precision, ("a", "b"), parent)
    with directory.claim(record, "cpu"):
        if error is None:
            return json_io.write(directory.diverged, {"cause": "", "parameters": 7})
        scores = {"train_loss": error / 100, "test_error": error, **dict(scores)}
        json_io.write(directory.result, scores | {"steps": 800, "parameters": 7})
        (path / "metrics.jsonl").write_text(json_io.dumps({"step": 800} | scores))
        directory.write_elapsed_seconds(800, 10 * error)


def write_study(directory, errors):
    rows = [resnets.Row(name, {"train.steps": n + 1}) for n, name in enumerate(errors)]
    definition = resnets.Study("quickstart", rows, title="$x_{")
    plan = make_plan(definition, directory, 5, 1, None, None, dry_run=True)
    plan.directory.write_manifest(plan.manifest)
    for row, row_errors in zip(plan.selected_rows, errors.values(), strict=True):
        for seed, error in enumerate(row_errors):
            job = row.make_job(row.candidates[0], seed)
            write_run(plan.directory.find_run_path(job), error, config=plan.make_config(job))
