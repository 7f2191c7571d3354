"""Runs the command line in a process that is forked from a server with the libraries imported.

Importing takes most of the time of a short run. A forked process skips the interpreter's shutdown,
so tests of a normal exit use `support.start_command` instead.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

from resnets.main import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["resnets.studies.runner", "resnets.plotting", "orbax.checkpoint"])


def _run_command(arguments, environment, output_path, setup):
    os.environ.clear()
    os.environ.update(environment)
    with open(output_path, "ab") as output:
        for descriptor in 1, 2:
            os.dup2(output.fileno(), descriptor)
    if setup:
        setup()
    sys.exit(main(arguments))


def signal_after_checkpoint(signal_number, process_index):
    """Makes that process signal itself as it starts the step after its first checkpoint.

    Only then is the stall timeout shortened, so that a slow start cannot exceed it.
    """
    import jax

    from resnets.training.run_writer import RunWriter
    from resnets.training.trainer import Trainer

    save_checkpoint, advance = RunWriter.save_checkpoint, Trainer.advance

    def signal_and_advance(*arguments):
        if jax.process_index() == process_index:
            os.kill(os.getpid(), signal_number)
        return advance(*arguments)

    def save_and_schedule_signal(*arguments):
        save_checkpoint(*arguments)
        Trainer.advance = signal_and_advance
        if signal_number == signal.SIGSTOP:
            os.environ["RESNETS_STALL_TIMEOUT"] = "1"

    RunWriter.save_checkpoint = save_and_schedule_signal


class ForkedCommand:
    """The subset of `subprocess.Popen` that `tests.support` uses, with stderr joined to stdout.

    The process calls `setup`, which must be picklable, before the command.
    """

    def __init__(self, *arguments, setup=None, **environment):
        self.args = list(map(str, arguments))
        self._output_directory = tempfile.TemporaryDirectory()
        self._output_path = Path(self._output_directory.name, "output.txt")
        self._output_path.touch()
        self._process = _CONTEXT.Process(
            target=_run_command,
            args=(self.args, os.environ | environment, self._output_path, setup),
            daemon=True,
        )
        self._process.start()

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, signal_number):
        if self.returncode is None:
            os.kill(self._process.pid, signal_number)

    def kill(self):
        self._process.kill()

    def read_output(self):
        return self._output_path.read_text("utf-8", "replace")

    def communicate(self, timeout=None):
        self._process.join(timeout)
        assert self.returncode is not None, f"No exit in {timeout} s: {self.args}"
        return self.read_output(), None
