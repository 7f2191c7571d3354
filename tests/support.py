"""Small experiments and comparisons that several test files use."""

import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from PIL import Image
from tensorboardX.record_writer import RecordWriter

import resnets
from resnets.config.resolver import resolve
from resnets.data.preprocessing import Normalizer
from resnets.runs.checkpoints import Checkpoints
from resnets.training.trained_model import TrainedModel

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"

TIMEOUT_SECONDS = 300  # For any wait on another process.

IMAGES = np.random.default_rng(0).integers(256, size=(6, 8, 8, 1), dtype=np.uint8)

# Two units a stage, so that each stage has a scanned part; 23 steps cross an epoch's end.
TINY = {
    "model.depth": 14,
    "model.width": 0.25,
    "model.bn_groups": 2,
    "data.flip": True,
    "data.cutout": 2,
    "train.steps": 30,
    "train.log_every": 4,
}

# Set before JAX starts: bit-for-bit comparisons are promised on the CPU only.
os.environ["JAX_PLATFORMS"] = "cpu"
# The tests' networks are tiny, and optimising their machine code would double the suite's time.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_cpu_opt_preset=FAST_COMPILE"
jax.config.update("jax_platforms", "cpu")


def make_tiny_config(**overrides):
    """Keywords spell a dotted name with two underscores."""
    return resnets.load_config("quickstart", TINY | to_dotted_names(overrides))


def to_dotted_names(overrides):
    return {name.replace("__", "."): value for name, value in overrides.items()}


def make_tiny_flags(**overrides):
    settings = TINY | to_dotted_names(overrides)
    return ["--config=quickstart", *(f"--config.{k}={v}" for k, v in settings.items())]


def write_classes(root, counts, seed=0):
    """Class directories of noisy 30×40 images, each class in another shade of grey."""
    rng = np.random.default_rng(seed)
    for shade, (name, count) in enumerate(counts.items()):
        (root / name).mkdir(parents=True)
        for n in range(count):
            pixels = rng.integers(60, size=(30, 40), dtype=np.uint8) + 60 * (shade % 4)
            Image.fromarray(pixels).save(root / name / f"{n}.png")
    return root


def write_tfds(root, name, features, splits, file_format):
    """A TFDS directory from each split's shards, each a list of serialised examples."""
    directory = root / name / "3.0.2"
    directory.mkdir(parents=True)
    for split, shards in splits.items():
        for n, records in enumerate(shards):
            path = directory / f"{name}-{split}.{file_format}-{n:05}-of-{len(shards):05}"
            if file_format == "tfrecord":
                writer = RecordWriter(str(path))  # TensorBoard's events are TFRecords.
            else:
                writer = ArrayRecordWriter(str(path), "group_size:1")
            for record in records:
                writer.write(record)
            writer.close()
    identity = tfds.core.DatasetIdentity(name, tfds.core.Version("3.0.2"), str(directory), "tests")
    info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
    info.set_file_format(file_format)
    sizes = [tfds.core.SplitInfo(n, list(map(len, shards)), 0) for n, shards in splits.items()]
    info.set_splits(tfds.core.SplitDict(sizes))
    info.write_to_directory(directory)
    return directory


def make_directory_flags(root, **overrides):
    """A very small ImageNet-style run on a directory."""
    settings = {"data.dir": root, "data.size": 32, "model.width": 1 / 16, "train.batch_size": 8}
    settings |= {
        "model.depth": None,
        "model.stages": (1, 1),
        "data.crop": "scale",
        "data.flip": True,
        "train.learning_rate": 1e-3,
        "train.optimizer": "sgd",
        "train.steps": 12,
        "train.log_every": 4,
        **to_dotted_names(overrides),
    }
    return ["--config=finetune", *(f"--config.{k}={v}" for k, v in settings.items())]


def start_command(*words, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", "resnets.main", *map(str, words)],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_until(condition, process):
    """Fails if `process` ends or the timeout passes before `condition()` is true."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline, f"No progress in {TIMEOUT_SECONDS} s: {process.args}"
        time.sleep(0.02)


def wait_for_checkpoint(checkpoints, after_step, process):
    wait_until(lambda: max(checkpoints.list_steps(), default=0) > after_step, process)


def wait_for_exit(process):
    """Returns the output. A process that exceeds the timeout is killed."""
    try:
        return process.communicate(timeout=TIMEOUT_SECONDS)[0]
    finally:
        process.kill()


def wait_for_success(process):
    output = wait_for_exit(process)
    assert process.returncode == 0, output
    return output


def load_last_checkpoint(run):
    checkpoints = Checkpoints(Path(run) / "checkpoints")
    return checkpoints.restore(checkpoints.list_steps()[-1])


def copy_rewound_run(run, copy, step):
    """A copy of a finished run, as if it had been killed just after saving `step`."""
    shutil.copytree(run, copy)
    (copy / "result.json").unlink()
    for later in Checkpoints(copy / "checkpoints").list_steps():
        if later > step:
            shutil.rmtree(copy / "checkpoints" / str(later))
    return copy


def generate_corruptions(content, count):
    """Every fourth is cut short, and the others have one bit flipped.

    Half are struck near an end, where a format's structure lies.
    """
    rng = random.Random(len(content))
    for number in range(count):
        index = rng.randrange(-256, 256) if rng.random() < 0.5 else rng.randrange(len(content))
        index, changed = index % len(content), bytearray(content)
        changed[index] ^= 1 << rng.randrange(8)
        yield bytes(changed) if number % 4 else content[:index]


def read_corruptions(file, count, read):
    """What `read` gives for each damaged `file`, unless it refuses and names the directory."""
    for stamp, content in enumerate(generate_corruptions(file.read_bytes(), count)):
        file.write_bytes(content)
        os.utime(file, (stamp, stamp))  # Writes come faster than the clock ticks.
        try:
            yield read()
        except resnets.ResnetsError as error:
            assert str(file.parent) in str(error)


def read_file_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_trees_close(actual, expected, tolerance=0.0, absolute=0.0):
    """Each array within `tolerance` of its largest entry.

    `absolute` is for arrays that are zero in exact arithmetic, and so hold only rounding errors.
    """

    def compare(path, a, b):
        bound = tolerance * np.abs(b).max() + absolute
        np.testing.assert_allclose(a, b, 0, bound, False, jax.tree_util.keystr(path))

    jax.tree.map_with_path(compare, actual, expected)


def assert_same_run(run, reference):
    assert_trees_close(load_last_checkpoint(run), load_last_checkpoint(reference))
    for name in "metrics.jsonl", "result.json":
        assert (run / name).read_text() == (reference / name).read_text()


def make_random_variables(model, seed=0):
    """Far from the initial values, at which a BN's scale and bias or a PELU's a and b hide."""
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        if path[-1].key == "kernel":
            fan_in = np.prod(leaf.shape[-4:-1])
            return rng.normal(0, fan_in**-0.5, leaf.shape).astype(np.float32)
        low, high = (-0.5, 0.5) if path[-1].key in ("bias", "mean") else (0.5, 1.5)
        return rng.uniform(low, high, leaf.shape).astype(np.float32)

    return jax.tree.map_with_path(draw, jax.eval_shape(model.initial_variables, jax.random.key(0)))


def make_random_model(config):
    model = resnets.build_model(config)
    return TrainedModel(
        resolve(config),
        model,
        make_random_variables(model),
        Normalizer(128, 64),
        0,
        tuple("0123456789"),
    )


def make_random_images(count=8, shape=(8, 8, 1), seed=1):
    return np.random.default_rng(seed).normal(size=(count, *shape)).astype(np.float32)
