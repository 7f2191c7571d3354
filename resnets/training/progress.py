"""A progress bar in a terminal or notebook, and plain lines anywhere else."""

import time
from typing import Any, Self

import jax

from resnets import console

_SECONDS_BETWEEN_LINES = 10
_LONG_RUN_SECONDS = 2 * 3600


class Progress:
    def __init__(self, start: int, total: int, batch_size: int) -> None:
        self._total, self._batch_size = total, batch_size
        self._call_count = 0
        self._print_time = -float("inf")
        self._test_status = ""
        bar_format = "{n}/{total} |{bar}| {desc}"
        self._bar = console.make_progress_bar(initial=start, total=total, bar_format=bar_format)

    def update(self, step: int, seconds_per_step: float, scores: dict[str, Any]) -> None:
        self._call_count += 1
        remaining_seconds = (self._total - step) * seconds_per_step
        remaining = console.format_duration(remaining_seconds)
        # The first call is a single step on cold memory, which predicts little.
        is_cpu = jax.default_backend() == "cpu"
        if self._call_count == 2 and is_cpu and remaining_seconds > _LONG_RUN_SECONDS:
            console.log_info(
                f"On this CPU the run needs about {remaining}. Use a GPU, or try "
                "--config.train.steps=4000 or a smaller model. Stopping loses nothing."
            )
        if "test_error" in scores:
            self._test_status = f", test {scores['test_error']:.2f}%"
        status = (
            f"loss {scores['train_loss']:.3f}, error {scores['train_error']:.1f}%"
            f"{self._test_status}, {self._batch_size / seconds_per_step:,.0f} images/s, "
            f"{remaining} left"
        )
        if console.is_interactive():
            self._bar.n = step
            self._bar.set_description_str(status)
        elif step == self._total or time.monotonic() > self._print_time + _SECONDS_BETWEEN_LINES:
            self._print_time = time.monotonic()
            console.log_info(f"step {step}/{self._total}: {status}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
