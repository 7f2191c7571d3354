"""Sets up .venv with the Python of .python-version and pinned libraries, then runs a task in it.

python3 bootstrap.py quickstart [--config.a.b=V ...]   trains a small ResNet on digits
python3 bootstrap.py test [pytest options]             runs the tests
python3 bootstrap.py setup                             only sets up .venv
"""

# Any Python from 3.6 on may start this file, so it uses no newer syntax.
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = str(VENV / "bin" / "python")
TASKS = {
    "quickstart": ["-m", "resnets.main", "--config=configs/quickstart.py"],
    "test": ["-m", "pytest", "-n", "2", "--dist=worksteal"],
    "setup": ["--version"],
}


def read_output(*command: str) -> str:
    """Returns the command's standard output, or "" if it is missing or fails."""
    try:
        return subprocess.check_output(command, stderr=subprocess.DEVNULL).decode()
    except (OSError, subprocess.CalledProcessError):
        return ""


def run_command(*command: str, advice: str = "") -> None:
    if subprocess.call(command):
        sys.exit(f"error: `{' '.join(command)}` failed, for the reason above. {advice}")


def install_uv(directory: str) -> str:
    advice = "Install uv (https://docs.astral.sh/uv/), then run this command again."
    run_command(sys.executable, "-m", "venv", directory, advice=advice)
    pip = f"{directory}/bin/python", "-m", "pip", "--disable-pip-version-check"
    run_command(*pip, "install", "--quiet", "--only-binary=uv", "uv", advice=advice)
    return f"{directory}/bin/uv"


def create_venv(version: str) -> None:
    """Replaces .venv. uv finds an installed interpreter of that version, or downloads one."""
    print(f"Creating {VENV} with Python {version}.", flush=True)
    with tempfile.TemporaryDirectory(prefix=".uv-", dir=ROOT) as directory:
        uv = shutil.which("uv") or install_uv(directory)
        options = "--quiet", "--no-project", "--clear", f"--python={version}"
        advice = f"Install Python {version}, then run this command again."
        run_command(uv, "venv", *options, str(VENV), advice=advice)


def install_packages() -> None:
    target = ".[dev,cuda]" if "GPU " in read_output("nvidia-smi", "-L") else ".[dev]"
    inputs = [(ROOT / name).read_bytes() for name in ("constraints.txt", "setup.cfg")]
    checksum = hashlib.sha256(ascii([inputs, target, str(ROOT)]).encode()).hexdigest()
    stamp = VENV / "installed"
    if stamp.exists() and stamp.read_text() == checksum:
        return
    print(f"Installing {target} into {VENV}. This happens once.", flush=True)
    # pip rather than uv, which ignores the mirrors and certificates of the user's pip.conf.
    if not read_output(PYTHON, "-m", "pip", "--version"):
        run_command(PYTHON, "-m", "ensurepip", "--default-pip")
    # Most modules are never imported, so their bytecode is left to Python if it may write any.
    bytecode = "--compile" if sys.dont_write_bytecode else "--no-compile"
    options = "--quiet", bytecode, "-c", "constraints.txt"
    run_command(PYTHON, "-m", "pip", "install", *options, "-e", target)
    stamp.write_text(checksum)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    os.chdir(ROOT)
    version = (ROOT / ".python-version").read_text().strip()
    if not read_output(PYTHON, "--version").startswith(f"Python {version}."):
        create_venv(version)
    install_packages()
    os.execv(PYTHON, [PYTHON, *TASKS[sys.argv[1]], *sys.argv[2:]])


if __name__ == "__main__":
    main()
