"""Runs the one-off passes over a data set, and reports their progress."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator

from resnets import console
from resnets.data.parallel_map import map_in_batches

_LOG_INTERVAL_SECONDS = 30
_BATCH_SIZE = 64


def track_progress[T](items: Iterable[T], total: int, activity: str, unit: str) -> Iterator[T]:
    """Yields `items`. A log file, such as a SLURM job's, gets lines in place of the bar."""
    console.log_info(f"{activity} {total:,} {unit}. This happens once.")
    log_time = time.monotonic()
    progress_bar = console.make_progress_bar(iterable=items, total=total, unit=f" {unit}")
    for count, item in enumerate(progress_bar, start=1):
        yield item
        if time.monotonic() - log_time >= _LOG_INTERVAL_SECONDS and not console.is_interactive():
            console.log_info(f"{activity} {count:,} of {total:,} {unit}")
            log_time = time.monotonic()


def map_images[T](function: Callable[[int], T], count: int, activity: str) -> Iterator[T]:
    """Yields `function` of each index in order. It may run in other processes."""
    batches = map_in_batches(function, range(count), _BATCH_SIZE, list)
    return track_progress(itertools.chain.from_iterable(batches), count, activity, "images")
