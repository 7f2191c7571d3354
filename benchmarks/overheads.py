"""What a default CIFAR run spends on anything but steps: python -m benchmarks.overheads DIR

A short run of ResNet-20 times each task, which is then counted as often as 64,000 steps need it.
"""

import statistics
import sys
import time
from collections import defaultdict
from typing import Any

import jax

import resnets
from benchmarks.case import get_scratch_directory
from resnets.training.evaluation import Evaluator
from resnets.training.run_writer import RunWriter
from resnets.training.train import MAX_EVALUATIONS, SECONDS_BETWEEN_CHECKPOINTS
from resnets.training.trainer import Trainer

RECIPE_STEPS, TIMED_STEPS = 64_000, 300
durations: dict[str, list[float]] = defaultdict(list)


def time_method(cls: type, name: str) -> None:
    original = getattr(cls, name)

    def call_timed(*arguments: Any) -> Any:
        start_time = time.perf_counter()
        result = jax.block_until_ready(original(*arguments))
        durations[name].append(time.perf_counter() - start_time)
        return result

    setattr(cls, name, call_timed)


def main() -> None:
    periods = dict.fromkeys(("train.eval_every", "train.checkpoint_every"), 100)
    settings = {"data.dir": sys.argv[1], "model.depth": 20, "train.steps": TIMED_STEPS, **periods}
    time_method(Evaluator, "__call__")
    time_method(RunWriter, "write_row")
    time_method(RunWriter, "save_checkpoint")
    time_method(Trainer, "advance")
    resnets.train(resnets.load_config("cifar_preact", settings), get_scratch_directory() / "run")

    medians = {name: statistics.median(seconds) for name, seconds in durations.items()}
    training = sum(durations["advance"]) / TIMED_STEPS * RECIPE_STEPS
    tasks = {
        "logging": medians["write_row"] * RECIPE_STEPS / 100,
        "evaluation": medians["__call__"] * MAX_EVALUATIONS,
        "checkpoints": medians["save_checkpoint"] * training / SECONDS_BETWEEN_CHECKPOINTS,
    }
    for name, seconds in {**tasks, "total": sum(tasks.values())}.items():
        print(f"{name:12}{seconds / training:7.2%}")


if __name__ == "__main__":
    main()
