"""The CPU kernels against float64."""

import os

import jax
import numpy as np
import pytest

from resnets.ops.cpu import compiler, ffi_header
from resnets.ops.cpu.backend import CpuBackend
from resnets.ops.fused_conv import ConvShape
from tests.fused_conv_reference import apply_fused, draw_arguments, measure_errors
from tests.support import assert_same_run, copy_rewound_run, start_command, wait_for_success

HOST = compiler.find_host_target()
pytestmark = pytest.mark.skipif(HOST is None, reason="the kernels do not cover this platform")
# Size, stride and padding.
WINDOWS = [(3, 1, 1), (1, 1, 0), (3, 2, 1), (3, 1, 0), (1, 2, 0), (2, 2, 0), (7, 2, 3)]


def make_backend(lanes, cpu_count=2):
    """LLVM splits or narrows vectors of any length, so the host runs every processor's tiling."""
    target = HOST._replace(lanes=lanes, accumulators=12 if lanes == 8 else 24)
    return CpuBackend(target, cpu_count, min_multiply_adds=0)


@pytest.mark.parametrize("seed", range(14))
def test_values_and_gradients_on_a_random_shape(seed):
    generator = np.random.default_rng(seed)
    backend = make_backend((16, 8, 4)[seed % 3], cpu_count=int(generator.integers(1, 9)))
    groups, images, height, width, *vectors = generator.integers(
        [1, 2, 3, 3, 1, 1], [4, 10, 23, 23, 5, 9]
    ).tolist()
    channels = [backend.MIN_CHANNELS * count for count in vectors]
    shape = ConvShape(groups * images, height, width, *channels, *WINDOWS[seed % 7], groups)
    assert backend.supports(shape)
    arguments = draw_arguments(shape, has_norm=seed % 4 > 0, has_skip=seed % 2, seed=seed)
    errors = measure_errors(backend, shape, arguments)
    assert all(error < 2e-5 for error in errors.values()), errors


def test_a_mean_of_a_thousand_deviations():
    shape = ConvShape(8, 8, 8, 16, 16, 3, 1, 1, 2)
    errors = measure_errors(make_backend(16), shape, draw_arguments(shape, True, True, mean=1000))
    # float32 holds such values to 6e-5 deviations, and a gradient jumps where that flips a ReLU.
    assert all(errors[name] < 2e-5 for name in ("y", "mean", "variance")), errors
    assert all(error < 2e-3 for error in errors.values()), errors


@pytest.mark.parametrize("name", ["x", "kernel", "scale", "skip"])
def test_nan_stays_visible(name):
    shape = ConvShape(8, 8, 8, 16, 16, 3, 1, 1, 2)
    arguments = draw_arguments(shape, True, True)
    arguments[name].flat[5] = np.nan
    compute_loss = lambda a: apply_fused(make_backend(16), shape, a)["variance"].sum()  # noqa: E731
    loss, gradients = jax.jit(jax.value_and_grad(compute_loss))(arguments)
    assert np.isnan(loss)
    assert np.isnan(gradients["kernel"]).any()


def test_a_resume_is_bit_identical_with_fewer_threads_and_a_damaged_kernel_cache(tmp_path):
    settings = {"model.stages": 1, "train.steps": 4, "train.keep_steps": 2}
    flags = ["--config=quickstart", *(f"--config.{k}={v}" for k, v in settings.items())]
    cache = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    wait_for_success(start_command(*flags, f"--workdir={tmp_path / 'run'}", **cache))
    kernel = min((tmp_path / "cache" / "resnets" / "kernels").iterdir())
    kernel.write_bytes(kernel.read_bytes()[:-100])
    resumed = copy_rewound_run(tmp_path / "run", tmp_path / "resumed", 2)
    process = start_command(*flags, f"--workdir={resumed}", **cache)
    os.sched_setaffinity(process.pid, [min(os.sched_getaffinity(0))])
    assert "Resuming" in wait_for_success(process)
    assert_same_run(resumed, tmp_path / "run")


def test_an_llvm_without_opaque_pointers_has_no_kernels(monkeypatch):
    monkeypatch.setattr(compiler.llvm, "llvm_version_info", (15, 0, 7))
    assert compiler.find_host_target.__wrapped__() is None


def test_an_unknown_ffi_version_has_no_kernels(monkeypatch):
    monkeypatch.setattr(ffi_header, "get_version", lambda: (1, 0))
    assert compiler.find_host_target.__wrapped__() is None
