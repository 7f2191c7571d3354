"""Times the one case given as JSON, and prints what it measured as JSON.

Once it has compiled, it prints a line, and waits for its standard input to close.
"""

import json
import math
import pkgutil
import resource
import statistics
import sys
import time
from functools import partial

from benchmarks.case import COMPILED, IMPLEMENTATIONS, Case, Runner

WINDOWS = 3


def time_steps(runner: Runner, steps: int) -> float:
    """Seconds a step."""
    start_time = time.perf_counter()
    if not math.isfinite(runner.run(steps)):
        sys.exit("the loss is not finite")
    return (time.perf_counter() - start_time) / steps


def choose_step_count(runner: Runner, seconds: float) -> int:
    estimate = time_steps(runner, 1)
    if estimate < 0.1:  # One short step says little.
        estimate = time_steps(runner, 10)
    return max(1, round(seconds / estimate))


def main() -> None:
    start_time = time.perf_counter()
    case = Case(**json.loads(sys.argv[1]))
    runner = pkgutil.resolve_name(f"benchmarks.{IMPLEMENTATIONS[case.implementation][1]}")(case)
    (runner.compile or partial(runner.run, 1))()
    first_step = time.perf_counter() - start_time
    print(COMPILED, flush=True)
    sys.stdin.read()
    loss = runner.run(1)  # After an update. CUDA graphs are recorded by now, too.
    steps = choose_step_count(runner, case.window)
    seconds = statistics.median(time_steps(runner, steps) for _ in range(WINDOWS))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    measured = {
        "seconds": seconds,
        "loss": loss,
        "start_up": first_step - seconds,
        "parameters": runner.parameters,
        "peak_bytes": runner.device_peak() or resident * (1 if sys.platform == "darwin" else 1024),
    }
    print(json.dumps(measured))


if __name__ == "__main__":
    main()
