"""Times `prepare` and the first step on many images: python -m benchmarks.many_images

Each case is a new process. "Cold" starts with an empty data cache, and "warm" follows `prepare`.
Memory is the peak of the process and its workers together. It exits with status 1 if a time or a
peak grows faster than the number of images.
"""

import argparse
import os
import subprocess
import sys
import time

import psutil

from benchmarks.case import get_scratch_directory, write_photographs
from benchmarks.measuring import ROOT, get_resident_bytes

_PIPELINES = {"in memory": (32, 32), "streamed": (160, 136)}  # The images' width and height.


def measure_command(words: list[str], cache_name: str) -> tuple[float, float]:
    """Returns the seconds until the command ends or has logged step 1, and its peak gigabytes."""
    scratch = get_scratch_directory()
    environment = os.environ | {
        "TFDS_DATA_DIR": str(scratch / cache_name),
        "JAX_ENABLE_COMPILATION_CACHE": "false",
    }
    output, start_time, peak_bytes = scratch / "output.txt", time.perf_counter(), 0
    with output.open("w") as file:
        command = [sys.executable, "-m", "resnets.main", *words]
        process = psutil.Popen(
            command, env=environment, cwd=ROOT, stdout=file, stderr=subprocess.STDOUT
        )
    while process.poll() is None and "\nstep 1/" not in output.read_text():
        peak_bytes = max(peak_bytes, get_resident_bytes(process))
        time.sleep(0.05)
    seconds = time.perf_counter() - start_time
    if process.poll():
        sys.exit(output.read_text())
    if process.poll() is None:
        process.kill()
        process.wait()
    return seconds, peak_bytes / 1e9


def measure_directory(pipeline: str, count: int) -> dict[str, tuple[float, float]]:
    directory = get_scratch_directory() / f"{pipeline} {count}"
    write_photographs(directory, count, *_PIPELINES[pipeline])
    settings = {"data.name": "folder", "data.dir": directory, "model.depth": 8}
    settings |= {"data.size": 32, "train.log_every": 1}
    flags = ["--config=cifar_preact", *(f"--config.{k}={v}" for k, v in settings.items())]
    return {
        "prepare": measure_command(["prepare", *flags], f"{directory.name} cache"),
        "first step, warm": measure_command(
            [*flags, f"--workdir={directory} warm"], f"{directory.name} cache"
        ),
        "first step, cold": measure_command(
            [*flags, f"--workdir={directory} cold"], f"{directory.name} empty"
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", nargs=2, type=int, default=[10_000, 100_000])
    parser.add_argument("--pipelines", nargs="+", choices=_PIPELINES, default=list(_PIPELINES))
    arguments = parser.parse_args()
    small_count, large_count = arguments.counts
    print(f"{'':30}{small_count:>11,} images{large_count:>11,} images   growth of time, memory")
    max_growth = 0.0
    for pipeline in arguments.pipelines:
        small, large = (measure_directory(pipeline, count) for count in arguments.counts)
        for case in small:
            cells = [f"{s:>8.1f} s{gb:>5.2f} GB" for s, gb in (small[case], large[case])]
            growth = [
                after / before for before, after in zip(small[case], large[case], strict=True)
            ]
            print(
                f"{f'{pipeline}: {case}':30}{''.join(cells)}   ×{growth[0]:.1f}, ×{growth[1]:.1f}"
            )
            max_growth = max(max_growth, *growth)
    sys.exit(max_growth > large_count / small_count)


if __name__ == "__main__":
    main()
