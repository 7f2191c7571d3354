"""One thing to time, and what every implementation shares."""

import atexit
import functools
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

CLASSES = 10
COMPILED = "compiled"  # What a worker prints when it is ready to be timed.
# A label, and the function under benchmarks/ that gives a Runner.
IMPLEMENTATIONS = {
    "resnets": ("resnets", "product:start"),
    "flax": ("plain Flax", "flax_peer:start"),
    "torch": ("PyTorch", "torch_peer:start"),
    "resnets_imagenet": ("resnets at 224", "product:start_imagenet"),
    "torch_imagenet": ("PyTorch at 224", "torch_imagenet:start"),
}


@dataclass(frozen=True)
class Case:
    implementation: str  # A key of CONTESTANTS.
    depth: int
    batch: int = 128
    precision: str = "float32"
    # For PyTorch "eager", "compiled" or "compiled by unit", then any ", CUDA graph".
    mode: str = ""
    note: str = ""  # Names the settings and the environment.
    window: float = 3.0  # Seconds in one timed window.
    settings: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def label(self) -> str:
        name = IMPLEMENTATIONS[self.implementation][0]
        return ", ".join(filter(None, (f"{name} {self.precision}", self.mode, self.note)))

    @property
    def bottleneck(self) -> bool:
        return self.depth == 164 or (self.depth - 2) % 6 != 0

    def units(self) -> Iterator[tuple[int, int, int, int]]:
        """Input channels, inner width, output channels and stride of each unit, for the peers."""
        inputs = 16
        for width in (16, 32, 64):
            outputs = width * (4 if self.bottleneck else 1)
            for index in range((self.depth - 2) // (9 if self.bottleneck else 6)):
                yield inputs, width, outputs, 2 if index == 0 and width > 16 else 1
                inputs = outputs


@dataclass(frozen=True)
class Runner:
    run: Callable[[int], float]  # Takes that many steps, waits for them and returns a loss.
    parameters: int
    device_peak: Callable[[], int]  # Bytes on an accelerator; 0 on a CPU.
    compile: Callable[[], object] | None = None  # By default, the first step does that.


def get_jax_peak_bytes() -> int:
    import jax  # Kept out of PyTorch's process.

    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)


def make_random_images(count: int = 50_000) -> tuple[np.ndarray, np.ndarray]:
    """Noise in CIFAR-10's shape: the time of a step does not depend on the pixels."""
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    return images, rng.integers(CLASSES, size=count, dtype=np.int32)


def write_photographs(
    directory: Path, count: int, width: int = 500, height: int = 375
) -> list[str]:
    """JPEGs in two class directories, by default of the usual size in ImageNet."""
    rng, paths = np.random.default_rng(0), []
    for number in range(count):
        coarse = rng.integers(256, size=(height // 4, width // 4, 3), dtype=np.uint8)
        path = directory / f"class{number % 2}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(coarse).resize((width, height)).save(path, quality=90)
        paths.append(str(path))
    return paths


@functools.cache
def get_scratch_directory() -> Path:
    """A directory that lasts as long as the process."""
    atexit.register(shutil.rmtree, directory := tempfile.mkdtemp())
    return Path(directory)
