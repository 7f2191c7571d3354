"""Defers SIGINT, SIGTERM and SIGHUP until the run is saved."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yields the signals received so far, and delivers the first on the way out.

    A second Ctrl-C does not wait.
    """
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def record_signal(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, the run goes on.
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, record_signal) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt  # The signal was ignored, but the run has stopped all the same.


@contextlib.contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Lets `finally` clauses run, which SIGTERM and SIGHUP by default do not."""
    with contextlib.ExitStack() as stack:
        in_main_thread = threading.current_thread() is threading.main_thread()
        for number in signal.SIGTERM, signal.SIGHUP:
            if in_main_thread and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield
