"""Times `list` and `report` on 10 and on 1,000 runs: python -m benchmarks.many_runs

The runs are synthetic: five seeds of each experiment, each with a log of 640 lines, as long as
that of the 64,000-step recipe. Each command runs in a new process, and the fastest of three counts.
"""

import itertools
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import resnets
from resnets.config import identity
from resnets.config.resolver import resolve
from resnets.runs import json_io
from resnets.runs.run_directory import RunDirectory, RunRecord

SEED_COUNT = 5
COMMANDS = (
    "list",
    "list --csv",
    "report",
    "report --x=model.depth --group=model.shortcut --format=pdf",
)


def write_runs(root: Path, run_count: int) -> None:
    rates, depths = (0.1, 0.05, 0.02, 0.01), range(8, 158, 6)
    experiments = itertools.product(rates, depths, ("identity", "none"))
    rows = [{"step": 100 * n, "train_loss": 1 / n, "test_error": 8 + 80 / n} for n in range(1, 641)]
    log, rng = "".join(map(json_io.dumps, rows)), random.Random(0)
    for index, values in enumerate(itertools.islice(experiments, run_count // SEED_COUNT)):
        names = "train.learning_rate", "model.depth", "model.shortcut"
        config = resolve(resnets.load_config("cifar_resnet", dict(zip(names, values, strict=True))))
        settings = identity.serialize_settings(config)
        for seed in range(SEED_COUNT):
            run = RunDirectory(root / f"experiment{index}" / f"seed{seed}")
            with run.claim(RunRecord(settings | {"seed": seed}, "data", "float32", ("a",)), "cpu"):
                scores = {"test_error": rng.gauss(8, 0.2), "train_loss": 0.01, "steps": 64000}
                json_io.write(run.result, scores | {"parameters": 269722})
                run.write_elapsed_seconds(64000, 300)
                (run.path / "metrics.jsonl").write_text(log)


def time_command(command: str, root: Path) -> tuple[float, float]:
    """Returns the wall-clock and CPU seconds."""
    arguments = [sys.executable, "-m", "resnets.main", *command.split(), str(root)]
    start, before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return time.perf_counter() - start, cpu_seconds


def main() -> None:
    for run_count in 10, 1000:
        with tempfile.TemporaryDirectory() as directory:
            write_runs(Path(directory), run_count)
            for command in COMMANDS:
                seconds, cpu_seconds = min(time_command(command, Path(directory)) for _ in range(3))
                print(f"{run_count:5} runs {seconds:6.2f} s (CPU {cpu_seconds:5.2f} s)  {command}")


if __name__ == "__main__":
    main()
