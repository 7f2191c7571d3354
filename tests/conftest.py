import os
import subprocess
import sys

import pytest

from resnets.main import main
from tests.run_fixtures import draw_run_figures
from tests.support import SHARED, TIMEOUT_SECONDS


@pytest.fixture(scope="session", autouse=True)
def isolated_caches(tmp_path_factory):
    """No test touches the user's caches, or downloads a data set from an outside server."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    os.environ.update(
        TFDS_DATA_DIR=str(root / "tfds"),
        XDG_CACHE_HOME=str(root / "cache"),
        HF_ENDPOINT="http://127.0.0.1:0",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HUB_ETAG_TIMEOUT="300",
        OPENBLAS_NUM_THREADS="1",
        NO_PROXY="127.0.0.1",
    )
    return root


@pytest.fixture(scope="session", autouse=True)
def skip_run_figures():
    with draw_run_figures(enabled=False):
        yield


@pytest.fixture(scope="session")
def cifar10_dir(tmp_path_factory):
    """The parent of the official binary directory."""
    script = SHARED / "unpack_cifar10.py"
    if not script.exists():
        pytest.skip("real CIFAR-10 is not in ../shared/data")
    directory = tmp_path_factory.mktemp("cifar10")
    subprocess.run(
        [sys.executable, script, directory],
        check=True,
        capture_output=True,
        timeout=TIMEOUT_SECONDS,
    )
    return directory


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process; gives its status, output and errors."""

    def run(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return run
