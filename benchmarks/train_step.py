"""Times a training step beside plain Flax and PyTorch: python -m benchmarks.train_step"""

import argparse
import time
from dataclasses import replace

from benchmarks.case import Case
from benchmarks.measuring import HEADING, Measured, format_row, measure, print_environment

DEFAULT_DEPTHS = [20, 164]
IMAGENET_DEPTH = 50  # This depth selects ResNet-50 at 224×224, with its JPEG input.
DEFAULT_SECONDS_PER_CASE, DEFAULT_SECONDS_IN_ALL, DEEP_SECONDS_PER_CASE = 80, 470, 600
# glibc otherwise hands large blocks back at every step, and the next one faults them in again.
_KEEP_MEMORY = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x7fffffffff"
_TUNED = {
    "note": "malloc tuned",
    "environment": {"GLIBC_TUNABLES": f"{_KEEP_MEMORY}:glibc.malloc.arena_max=1"},
}


def list_cases(depth: int, batch: int, platform: str, precision: str) -> list[Case]:
    window = 8.0 if platform == "cpu" and depth > 50 else 3.0  # A whole call of the trainer's.
    product = Case("resnets", depth, batch, precision, window=window)
    if depth == IMAGENET_DEPTH:
        product = replace(product, implementation="resnets_imagenet")
        return [product, replace(product, implementation="torch_imagenet", mode="eager", **_TUNED)]
    flax = replace(product, implementation="flax")
    grouped = replace(product, note="2 BN groups", settings={"model.bn_groups": 2})
    modes = ["eager", "compiled by unit"]
    if platform == "gpu":
        modes = [
            f"{mode}{graph}" for mode in (*modes, "compiled") for graph in ("", ", CUDA graph")
        ]
    torch = [
        replace(product, implementation="torch", precision=dtype, mode=mode)
        for mode in (modes if platform != "tpu" else [])
        for dtype in ("float32", "bfloat16")
    ]
    if platform == "cpu":
        return [product, grouped, flax, *(replace(peer, **_TUNED) for peer in (flax, *torch))]
    return [product, grouped, flax, *torch]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depths", type=int, nargs="+", default=DEFAULT_DEPTHS)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--only", nargs="+", default=[""], help="words in the labels to run")
    parser.add_argument("--seconds", type=float, help="the cap on each case's time")
    parser.add_argument("--gigabytes", type=float, help="the cap on each case's host memory")
    arguments = parser.parse_args()

    quick = arguments.depths == DEFAULT_DEPTHS and not arguments.seconds
    deadline = time.monotonic() + (DEFAULT_SECONDS_IN_ALL if quick else float("inf"))
    seconds = arguments.seconds or (DEFAULT_SECONDS_PER_CASE if quick else DEEP_SECONDS_PER_CASE)
    platform, precision = print_environment()
    print(HEADING)

    planned = [
        c for d in arguments.depths for c in list_cases(d, arguments.batch, platform, precision)
    ]
    planned = [c for c in planned if any(word in c.label for word in arguments.only)]
    # Compiling PyTorch can take minutes, so it gets the time that the others leave.
    planned.sort(key=lambda case: case.mode.startswith("compiled"))
    product: dict[int, Measured] = {}
    for case in planned:
        left = min(seconds, deadline - time.monotonic())
        measured = measure(case, left, 1e9 * (arguments.gigabytes or 0))
        if case.implementation.startswith("resnets"):
            product.setdefault(case.depth, measured)
        print(format_row(case, measured, product.get(case.depth, "")), flush=True)


if __name__ == "__main__":
    main()
