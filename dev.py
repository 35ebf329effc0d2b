#!/usr/bin/env python3
"""Sets up .venv on first use, then runs one task. It needs nothing but Python.

python dev.py lab          open the tour in JupyterLab
python dev.py test         run the tests; further arguments go to pytest
python dev.py lint         ruff, mypy and the direction of imports
python dev.py benchmark    measure against the peers
"""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
EXTRAS = {"lab": "lab", "test": "test", "lint": "test", "benchmark": "test"}


def run(*command: object, check: bool = True) -> None:
    environment = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # every worker would compile the package anew
    status = subprocess.run([BIN / "python", "-m", *map(str, command)], cwd=ROOT, env=environment).returncode
    if status and check:
        sys.exit(status)


def set_up(extras: str) -> None:
    recipe = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    stamp = VENV / f"{extras}-{hashlib.sha256(recipe).hexdigest()[:12]}"
    if not stamp.exists():
        print("Setting up .venv, which takes a few minutes the first time.", flush=True)
        venv.create(VENV, with_pip=True)
        run("pip", "install", "--quiet", "--constraint", "constraints.txt", "--editable", f".[{extras}]")
        stamp.touch()


def main(task: str = "", *arguments: str) -> None:
    if task not in EXTRAS:
        sys.exit(__doc__)
    if not (3, 11) <= sys.version_info[:2] <= (3, 13):
        sys.exit(f"This is Python {sys.version.split()[0]}. Run it with Python 3.11, 3.12 or 3.13.")
    set_up(EXTRAS[task])
    if task == "lab":
        as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
        run("jupyterlab", "notebooks/01-tour.ipynb", *as_root, *arguments)
    elif task == "test":
        if not shutil.which("chromium"):
            run("playwright", "install", "chromium", check=False)
        run("pytest", "--numprocesses=2", "--dist=loadfile", *arguments)
    elif task == "lint":
        run("ruff", "check")
        run("ruff", "format", "--check")
        run("mypy")
        subprocess.run([BIN / "lint-imports"], cwd=ROOT, check=True)
    else:
        subprocess.run([BIN / "python", "benchmarks/run.py"], cwd=ROOT, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
