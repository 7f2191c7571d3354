"""Kills training and a study, fills their disk and damages their files, through the command line.

python -m benchmarks.resilience [--parts kills disk damage] [--small-disk EMPTY_DIR]

Each case must end with the weights, logs and results of a run that nothing disturbed.
--small-disk is the root of a file system of some 30 MB, such as a tmpfs. It gets filled.
"""

import argparse
import contextlib
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax

from resnets.runs.checkpoints import Checkpoints

KILLS, FILLS = 20, 6
_SETTINGS = {"data.flip": True, "model.width": 0.5, "train.checkpoint_every": 10}
_STUDY = f"""
import resnets

def get_study():
    rows = resnets.grid({{"model.shortcut": ["identity", "dropout"]}})
    return resnets.Study("quickstart", rows, seeds=2, overrides={_SETTINGS | {"train.steps": 60}})
"""
_STORED = (
    *("config.json", "config.backup.json", "result.json", "times.json", "metrics.jsonl"),
    *("preprocessing.npz", "curves.png", "events.out.*", "checkpoints/60/checksums.json"),
    *("checkpoints/60/_METADATA", "checkpoints/60/**/d/*"),
)
_CACHED = ("tfds/**/examples.npz", "resnets/jax/jit_run_steps-*")
rng = random.Random(0)


class Command:
    """One command line, with its run directory and its caches under `home`."""

    def __init__(self, words: list[str], home: Path) -> None:
        self.words, self.home, self.workdir = words, home, home / "work"

    def start(self) -> subprocess.Popen[str]:
        caches = {"TFDS_DATA_DIR": str(self.home / "tfds"), "XDG_CACHE_HOME": str(self.home)}
        return subprocess.Popen(
            [sys.executable, "-m", "resnets.main", *self.words, f"--workdir={self.workdir}"],
            env=os.environ | caches,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self) -> str:
        status, message = get_outcome(self.start())
        assert status == 0, message
        return message

    def saving(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return any(self.workdir.rglob(".unfinished"))
        return False

    def outcome(self, files: tuple[str, ...] = ("result.json", "metrics.jsonl")) -> list[object]:
        found: list[object] = []
        for run in sorted(file.parent for file in self.workdir.rglob("result.json")):
            saved = Checkpoints(run / "checkpoints")
            arrays = jax.tree.leaves(saved.restore(saved.require_valid_step(None)))
            found += [*(a.tobytes() for a in arrays), *((run / n).read_bytes() for n in files)]
        return found


def get_outcome(process: subprocess.Popen[str]) -> tuple[int, str]:
    message = process.communicate(timeout=300)[1].strip()
    assert "Traceback" not in message, message
    return process.returncode, message


def wait_until(condition: Callable[[], bool], process: subprocess.Popen[str]) -> None:
    while process.poll() is None and not condition():
        time.sleep(0.005)


def run_kills(command: Command, reference: Command) -> None:
    """Half come in the first ten seconds, and half within a moment of a save's start."""
    killed = in_saves = ends = 0
    while killed < KILLS:
        left_over, process = command.saving(), command.start()
        if killed % 2:
            wait_until(lambda stale=left_over: not (stale and command.saving()), process)
            wait_until(command.saving, process)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(rng.uniform(0, 0.1 if killed % 2 else 10))
        process.kill()
        status, message = get_outcome(process)
        assert status in (0, -9), message
        killed += status == -9
        in_saves += command.saving() and (killed % 2 == 0 or not left_over)
        if status == 0 or killed == KILLS:
            command.finish()
            assert command.outcome() == reference.outcome()
            shutil.rmtree(command.workdir)
            ends += 1
    print(f"{command.words[0]}: {killed} kills, {in_saves} inside a save; {ends} identical ends")


def run_full_disk(command: Command, reference: Command) -> None:
    ballast = command.home / "ballast"
    for number in range(FILLS):
        process = command.start()
        if number:  # The first finds the disk full before there is any data or compiled code.
            wait_until(command.saving, process)
            time.sleep(rng.uniform(0, 0.3))
        with contextlib.suppress(OSError), ballast.open("wb", buffering=0) as file:
            while file.write(bytes(2**20)):
                pass
        os.truncate(ballast, ballast.stat().st_size - number % 2 * rng.randrange(100_000))
        status, message = get_outcome(process)
        ballast.unlink()
        assert status == 1, message
        print(f"full disk: {message.splitlines()[-1]}")
    command.finish()
    assert command.outcome() == reference.outcome()
    print(f"{FILLS} full disks; an identical end")


def run_corruption(command: Command, reference: Command) -> None:
    """After each, the study's command runs again. A line of the log is all that may be lost."""
    stored = [f"work/*/seed0/{pattern}" for pattern in _STORED]
    for pattern in "work/study.json", *stored, *_CACHED:
        for fault in "truncated", "flipped":
            shutil.rmtree(command.home, ignore_errors=True)
            shutil.copytree(reference.home, command.home)
            run = min(command.workdir.glob("*/seed0"))
            if not pattern.endswith("result.json"):  # As if it had been killed near its end.
                (run / "result.json").unlink()
                if "checkpoints" not in pattern:
                    shutil.rmtree(run / "checkpoints" / "60")
            found = list(command.home.glob(pattern))
            for file in [path for path in found if run in path.parents][:1] or found:
                content = bytearray(file.read_bytes())
                content[index := rng.randrange(len(content))] ^= 1 << rng.randrange(8)
                file.write_bytes(content[:index] if fault == "truncated" else content)
            status, message = get_outcome(command.start())
            if status and "preprocessing.npz" in message:
                file.unlink()  # As the message says.
                command.finish()
            assert found and command.outcome(("result.json",)) == reference.outcome(
                ("result.json",)
            )
            print(f"{pattern} {fault}: identical, status {status}. {message[:250]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=["kills", "disk", "damage"])
    parser.add_argument("--small-disk", type=Path)
    arguments = parser.parse_args()
    if arguments.small_disk and (
        any(arguments.small_disk.iterdir()) or shutil.disk_usage(arguments.small_disk).total > 1e9
    ):
        parser.error("--small-disk must be empty, and on a file system of under 1 GB")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "study.py").write_text(_STUDY)
        settings = _SETTINGS | {"train.steps": 400}
        train = [
            "train",
            "--config=quickstart",
            *(f"--config.{n}={v}" for n, v in settings.items()),
        ]
        study = ["study", str(scratch / "study.py")]
        cases = [("kills", run_kills, train, None), ("kills", run_kills, study, None)]
        if arguments.small_disk:
            cases += [("disk", run_full_disk, train, arguments.small_disk)]
        cases += [("damage", run_corruption, study, None)]
        for number, (part, case, words, home) in enumerate(cases):
            if part in arguments.parts:
                (reference := Command(words, scratch / words[0])).finish()
                case(Command(words, home or scratch / str(number)), reference)


if __name__ == "__main__":
    main()
