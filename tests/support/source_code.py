"""Generated code as its users meet it: saved, run by itself, and put to ruff."""

import runpy
import subprocess
import sys

import numpy as np
import pytest


def saved(model, folder, name="net.py"):
    """The globals of the saved script, and its text."""
    path = model.save(folder / name)
    return runpy.run_path(str(path)), path.read_text()


def run_module(module, *arrays):
    torch = pytest.importorskip("torch")
    results = module(*map(torch.from_numpy, arrays))
    return [y.detach().numpy() for y in (results if isinstance(results, tuple) else [results])]


def assert_same_results(actual, expected):
    for found, wanted in zip(actual, expected, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(
            found, wanted, rtol=2e-4, atol=2e-5 * max(np.abs(wanted).max(initial=0), 1)
        )


def assert_passes_ruff(path):
    pytest.importorskip("ruff")
    for command in (["check", "--extend-select=E,W,I,B,UP,SIM,RET"], ["format", "--diff"]):
        arguments = [sys.executable, "-m", "ruff", *command, "--isolated", "--no-cache", str(path)]
        done = subprocess.run(arguments, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
