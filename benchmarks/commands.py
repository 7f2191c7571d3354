"""Times commands and functions on small and large inputs: python -m benchmarks.commands DIR

DIR holds CIFAR-10. Each case is a new process, timed from its start to its end, with its peak
memory. Programs compiled by one case are in the cache for the next, unless it says "cold".
"""

import argparse
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks.case import get_scratch_directory, write_photographs
from benchmarks.measuring import ROOT

_UNTIL_FIRST_STEP = """
import os, sys, jax
from resnets.main import main
from resnets.training.trainer import Trainer
Trainer.advance = lambda self, state, *_: jax.block_until_ready(state) and os._exit(0)
sys.exit(main() or 1)
"""
_WITH_MODEL = """
import sys, jax, resnets
trained = resnets.load(sys.argv[1])
images = jax.random.uniform(jax.random.key(0), (16, 32, 32, 3), maxval=255)
total = lambda variables, x: trained.model.apply(variables, trained.preprocess(x)).sum()
jax.block_until_ready({})
"""
_UNTRAINED = """
import sys, jax, resnets
from resnets.config.resolver import resolve
from resnets.data.preprocessing import IMAGENET_STATISTICS
from resnets.training.trained_model import TrainedModel
config = resolve(resnets.load_config("cifar_preact", {"model.depth": int(sys.argv[1])}))
model = resnets.build_model(config)
variables = model.initial_variables(jax.random.key(0))
untrained = TrainedModel(config, model, variables, IMAGENET_STATISTICS, 0, tuple("0123456789"))
resnets.export(untrained, "safetensors", sys.argv[2])
"""
_MAIN = "-m", "resnets.main"

Cases = Iterator[tuple[str, list[str]]]


def list_cases(data: str) -> dict[str, Cases]:
    """Each group's labels and Python's arguments. A group makes its inputs as it goes."""

    def cifar(depth: int, *more: str) -> list[str]:
        settings = f"data.dir={data}", f"model.depth={depth}", *more
        return ["--config=cifar_preact", *(f"--config.{setting}" for setting in settings)]

    def list_start_up_cases() -> Cases:
        yield "--help", [*_MAIN, "--help"]
        yield "a config error", [*_MAIN, *cifar(21)]
        for depth in 20, 10_010:
            yield f"summary, {depth} layers", [*_MAIN, "summary", *cifar(depth)]
        yield "prepare", [*_MAIN, "prepare", *cifar(20)]
        for depth, cache in itertools.product((20, 1001), ("cold", "warm")):
            words = *cifar(depth), f"--workdir={get_scratch_directory()}/{depth}{cache}"
            yield f"first step, {depth} layers, {cache}", ["-c", _UNTIL_FIRST_STEP, *words]

    def list_commands(depth: int) -> Cases:
        photographs = write_photographs(get_scratch_directory() / "photographs", 256)
        run, out = f"{get_scratch_directory()}/run{depth}", f"{get_scratch_directory()}/out{depth}"
        weights = f"{out}/model.safetensors"
        yield "build_model, initialise, export", ["-c", _UNTRAINED, str(depth), out]
        yield "import", [*_MAIN, "import", weights, *cifar(depth), f"--workdir={run}"]
        if depth < 100:  # The test set takes deep nets minutes, all of it arithmetic.
            yield "evaluate", [*_MAIN, "evaluate", run]
        yield "predict 1 image", [*_MAIN, "predict", run, photographs[0]]
        yield "predict 256 images", [*_MAIN, "predict", run, *photographs]
        yield "gradflow", [*_MAIN, "gradflow", run, f"--out={out}"]
        yield "gradflow --paths", [*_MAIN, "gradflow", run, "--paths", f"--out={out}"]
        yield "saliency", [*_MAIN, "saliency", run, photographs[0], f"--out={out}.png"]
        for kind in "caffe", "onnx", "safetensors":
            yield f"export to {kind}", [*_MAIN, "export", run, f"--format={kind}", f"--out={out}"]
        yield "load and call", ["-c", _WITH_MODEL.format("trained(images)"), run]
        gradient = "jax.jit(jax.grad(total))(trained.variables, images)"
        yield "load and jax.grad", ["-c", _WITH_MODEL.format(gradient), run]

    def list_study_cases() -> Cases:
        yield "study shortcuts --dry-run", [*_MAIN, "study", "shortcuts", "--dry-run"]

    by_depth = {f"{depth}-layers": list_commands(depth) for depth in (20, 1001)}
    return {
        "start-up": list_start_up_cases(),
        **by_depth,
        "studies": list_study_cases(),
    }


def time_command(arguments: list[str]) -> str:
    caches = {
        "JAX_COMPILATION_CACHE_DIR": None,
        "XDG_CACHE_HOME": str(get_scratch_directory() / "cache"),
    }
    environment = {n: v for n, v in (os.environ | caches | {"PYTHONPATH": str(ROOT)}).items() if v}
    start_time = time.perf_counter()
    command = [sys.executable, *arguments]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    _, status, usage = os.wait4(subprocess.Popen(command, env=environment, **quiet).pid, 0)
    failed = f"  exit status {os.waitstatus_to_exitcode(status)}" if status else ""
    return f"{time.perf_counter() - start_time:>9.1f}{usage.ru_maxrss / 1e6:>9.2f}{failed}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--only", nargs="+", default=[""], help="words in the groups to run")
    arguments = parser.parse_args()
    for name, group in list_cases(os.path.abspath(arguments.data)).items():
        if any(word in name for word in arguments.only):
            print(f"\n{name:36}{'seconds':>9}{'peak GB':>9}")
            for label, words in group:
                print(f"{label:36}{time_command(words)}", flush=True)


if __name__ == "__main__":
    main()
