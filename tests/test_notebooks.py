"""Executes each notebook unmodified. On a CPU, the notebooks train small networks on digits."""

import os
import re

import nbformat
import pytest
from nbclient import NotebookClient

import resnets
from tests.support import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_and_displays_figures(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    # These networks train for long enough to repay some optimisation.
    monkeypatch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"].replace("level=0", "level=1"))
    notebook = nbformat.read(path, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert cells[0].source == nbformat.read(NOTEBOOKS[0], 4).cells[1].source
    used_names = set(re.findall(r"\bresnets\.(\w+)", "\n".join(cell.source for cell in cells)))
    assert used_names <= set(resnets.__all__)

    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    nbformat.write(notebook, tmp_path / "executed.ipynb")
    outputs = [output["data"] for cell in cells for output in cell.outputs if "data" in output]
    assert sum("image/png" in data for data in outputs) >= 2
    assert all(len(data["text/plain"]) < 300 for data in outputs)
    widgets = notebook.metadata.widgets["application/vnd.jupyter.widget-state+json"]["state"]
    bars = [w["state"] for w in widgets.values() if w["model_name"] == "FloatProgressModel"]
    assert bars
    assert all(bar["value"] == bar["max"] for bar in bars)
