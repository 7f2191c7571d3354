"""What makes the tests that train many small runs cheap."""

from unittest import mock

from resnets.runs.run_directory import RunDirectory

# A network of one unit compiles fastest. It serves where the architecture is irrelevant.
ONE_UNIT = {"model__depth": None, "model__stages": (1,), "model__unit": "single"}


_write_figures = RunDirectory.write_figures


def draw_run_figures(enabled=True):
    """A context or decorator. conftest.py disables drawing, which is slower than a tiny run."""
    write_figures = _write_figures if enabled else lambda *_: None
    return mock.patch.object(RunDirectory, "write_figures", write_figures)
