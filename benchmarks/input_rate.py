"""Times the training input: python -m benchmarks.input_rate [JPEG_DIRECTORY] [--peers]

Each row decodes JPEGs, takes random resized crops with antialiased bicubic resampling, and makes
uint8 batches. It runs in its own process, and is charged the CPU time of its threads and children.
The last column is its rate over the core count times the rate of a plain loop on one core. One
plain loop on every core shows the limit of the machine, whose cores may be hardware threads.
"""

import argparse
import importlib.util
import itertools
import json
import math
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

from benchmarks.case import get_scratch_directory, write_photographs
from resnets.data import parallel_map
from resnets.data.image_io import open_image
from resnets.data.resize_crop import ResizeAndCrop

BATCH, SIZE, MEASURED_SECONDS, MIN_EPOCH_IMAGES = 256, 224, 4, 10_000
FRAMING = ResizeAndCrop("scale_aspect", SIZE, SIZE, 256)


def iterate_plain_loop(paths: list[str]) -> Iterator[Any]:
    rng, order = random.Random(0), itertools.cycle(paths)
    while True:
        images = map(open_image, itertools.islice(order, BATCH))
        yield np.stack([FRAMING.transform_for_training(rng, image) for image in images])


def iterate_threads(paths: list[str]) -> Iterator[Any]:
    parallel_map.WORKER_START_SECONDS = math.inf
    return iterate_resnets(paths)


def iterate_resnets(paths: list[str]) -> Iterator[Any]:
    from resnets.data.readers.class_directories import Files
    from resnets.data.streamed import StreamedExamples

    labels = np.zeros(len(paths), int)
    streamed = StreamedExamples(Files(paths, labels, labels), FRAMING)
    return streamed.iterate_training_batches(0, BATCH, range(10**6), np.arange(BATCH))


def iterate_tf_data(paths: list[str]) -> Iterator[Any]:
    import tensorflow as tf

    def read(path: Any) -> Any:
        encoded = tf.io.read_file(path)
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(encoded),
            tf.zeros((0, 0, 4)),
            min_object_covered=0,
            area_range=(0.08, 1),
            use_image_if_no_bounding_boxes=True,
        )
        crop = tf.io.decode_and_crop_jpeg(encoded, tf.concat([corner[:2], size[:2]], 0), channels=3)
        resized = tf.image.resize(crop, (SIZE, SIZE), "bicubic", antialias=True)
        return tf.saturate_cast(resized, tf.uint8), 0

    files = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(paths)).repeat()
    return iter(files.map(read, tf.data.AUTOTUNE).batch(BATCH).prefetch(2))


def iterate_data_loader(paths: list[str], batch: int = BATCH) -> Iterator[Any]:
    """The Pillow calls of torchvision's ImageFolder, RandomResizedCrop and PILToTensor."""
    import torch

    class Crops(torch.utils.data.Dataset):
        def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
            image = Image.open(paths[index]).convert("RGB")
            crop = image.crop(FRAMING.sample_training_box(random.Random(), *image.size))
            return torch.from_numpy(np.array(crop.resize((SIZE, SIZE), Image.BICUBIC))), 0

    order = itertools.cycle(range(len(paths)))
    options = {"num_workers": parallel_map.count_cores(), "multiprocessing_context": "fork"}
    options["pin_memory"] = torch.cuda.is_available()
    return iter(torch.utils.data.DataLoader(Crops(), batch, sampler=order, **options))


# Each has the seconds for which it warms up.
PIPELINES = {
    "plain loop": (iterate_plain_loop, 1),
    "resnets, threads only": (iterate_threads, 1),
    "resnets": (iterate_resnets, 4),
    "tf.data": (iterate_tf_data, 4),
    "DataLoader": (iterate_data_loader, 4),
}
PEER_PACKAGES = {"tf.data": "tensorflow", "DataLoader": "torch"}


def measure_rates(batches: Iterator[Any], seconds: float) -> list[float]:
    """Returns images per CPU second, and per second."""

    def read_clocks() -> np.ndarray:
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return np.array([sum(sum(p.cpu_times()[:2]) for p in family), time.perf_counter()])

    start_clocks, image_count = read_clocks(), 0
    while time.perf_counter() < start_clocks[1] + seconds:
        next(batches)
        image_count += BATCH
    return (image_count / (read_clocks() - start_clocks)).tolist()


def run_pipeline(name: str, directory: Path, copies: int = 1) -> tuple[float, float]:
    command = [sys.executable, "-m", __spec__.name, directory, f"--alone={name}"]
    environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "JAX_PLATFORMS": "cpu"}
    processes = [
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(copies)
    ]
    rates = np.array([json.loads(process.communicate()[0]) for process in processes])
    return rates[:, 0].mean(), rates[:, 1].sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, nargs="?", help="by default, synthetic images")
    parser.add_argument("--peers", action="store_true", help="also time tf.data and PyTorch")
    parser.add_argument("--alone", choices=PIPELINES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if (directory := arguments.directory) is None:
        write_photographs(directory := get_scratch_directory(), 128)
    files = directory.rglob("*")
    paths = sorted(str(path) for path in files if path.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        sys.exit(f"error: {directory} holds no JPEG files")
    if arguments.alone:
        iterate_batches, warmup_seconds = PIPELINES[arguments.alone]
        # An epoch has a fixed cost, such as 25 ms for Grain's shuffle, so few files are repeated.
        next(batches := iterate_batches(paths * math.ceil(MIN_EPOCH_IMAGES / len(paths))))
        measure_rates(batches, warmup_seconds)
        print(json.dumps(measure_rates(batches, MEASURED_SECONDS)))
        return

    core_count = parallel_map.count_cores()
    print(f"{len(paths):,} images, {core_count} cores")
    print(f"{'':24}{'images a CPU second':>22}{'images a second':>18}{'ratio':>8}")
    one_core_rates = run_pipeline("plain loop", directory)

    def print_row(label: str, cpu_rate: float, rate: float) -> None:
        ratio = rate / (core_count * one_core_rates[1])
        print(f"{label:24}{cpu_rate:>22,.0f}{rate:>18,.0f}{ratio:>8.2f}", flush=True)

    print_row("plain loop, one core", *one_core_rates)
    print_row("plain loop, every core", *run_pipeline("plain loop", directory, core_count))
    for name in "resnets, threads only", "resnets":
        print_row(name, *run_pipeline(name, directory))
    for name, package in PEER_PACKAGES.items() if arguments.peers else ():
        if importlib.util.find_spec(package):
            print_row(name, *run_pipeline(name, directory))
        else:
            print(f"{name:24}not measured: {package} is not installed", flush=True)


if __name__ == "__main__":
    main()
