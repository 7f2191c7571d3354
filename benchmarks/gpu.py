"""Times a training step on the GPU beside PyTorch at its best: python -m benchmarks.gpu

All cases compile at once, in separate processes, and are then timed one at a time.
"""

import argparse
import itertools
import sys
from dataclasses import replace

from benchmarks.case import Case, get_scratch_directory
from benchmarks.measuring import HEADING, format_row, measure_all, print_environment

SECONDS_PER_CASE, RECIPE_STEPS = 60, 64_000


def list_cases(depth: int, precision: str, is_rehearsal: bool) -> list[Case]:
    """The first case is the product with its default settings."""
    product = Case("resnets", depth, 4 if is_rehearsal else 128, precision, window=0.3)
    cache = {
        "TORCHINDUCTOR_CACHE_DIR": str(get_scratch_directory())
    }  # Equal units share their kernels.
    mode = "eager" if is_rehearsal else "compiled by unit, CUDA graph"
    cases = [product, replace(product, implementation="torch", mode=mode, environment=cache)]
    if depth == 20:  # Deeper networks take minutes to compile whole.
        cases.append(replace(cases[1], mode="compiled, CUDA graph"))
    cases.append(replace(product, note="speed.kernels=xla", settings={"speed.kernels": "xla"}))
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depths", type=int, nargs="+", default=[20, 110, 164, 1001])
    parser.add_argument("--seconds", type=float, default=220, help="the timeout for compiling")
    parser.add_argument("--rehearsal", action="store_true", help="tiny cases, for a CPU")
    arguments = parser.parse_args()
    platform, precision = print_environment()
    if platform != "gpu" and not arguments.rehearsal:
        sys.exit("error: JAX sees no GPU. Use benchmarks.train_step, or add --rehearsal.")
    depths = [8] if arguments.rehearsal else arguments.depths
    cases = [case for depth in depths for case in list_cases(depth, precision, arguments.rehearsal)]
    print(HEADING, flush=True)
    results = zip(cases, measure_all(cases, arguments.seconds, SECONDS_PER_CASE), strict=True)
    for _, group in itertools.groupby(results, lambda pair: pair[0].depth):
        product = None
        for case, measured in group:
            print(format_row(case, measured, product := product or measured), flush=True)
        if isinstance(product, dict):
            print(f"{'':7}{RECIPE_STEPS:,} steps: {product['seconds'] * RECIPE_STEPS / 60:.1f} min")


if __name__ == "__main__":
    main()
