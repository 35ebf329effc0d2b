"""Every notebook of the course runs top to bottom, quietly, within Binder's memory."""

import contextlib
import json
import os
import re
import threading
from importlib.util import find_spec
from pathlib import Path

import nbformat
import psutil
import pytest
from nbclient import NotebookClient
from support.display import dense

import nbconvert_kit as nk

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
BINDER_BYTES = 2 * 2**30
OUTPUT_BYTES = 300_000
OUTPUT_LINES = 60
SILENCERS = ("PYTEST_CURRENT_TEST", "TF_CPP_MIN_LOG_LEVEL")
"""With these set, a cell doesn't show what native libraries print."""
FIGURE = re.compile(r"\d[\d.,]*(?:%|e-\d+| (?:ms|kB|MB|GB)\b)")
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@contextlib.contextmanager
def memory_readings():
    """Of the processes that are started meanwhile, together. Shared pages count once where that is known."""
    readings, finished, earlier = [], threading.Event(), set(psutil.Process().children(recursive=True))

    def used(process):
        with contextlib.suppress(psutil.Error):
            info = process.memory_full_info()
            return getattr(info, "pss", info.rss)
        return 0

    def watch():
        while not finished.wait(0.25):
            readings.append(sum(map(used, set(psutil.Process().children(recursive=True)) - earlier)))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield readings
    finally:
        finished.set()
        watcher.join()


def lines_of_text(output):
    """Those that a reader sees. A result that has HTML or a picture shows that instead."""
    data = output.get("data", {})
    shown = data.get("text/plain", "") if len(data) == 1 else ""
    return len("\n".join([output.get("text", shown), *output.get("traceback", [])]).splitlines())


def test_an_interrupt_prints_one_line(monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("nbconvert_kit.api.convert.convert", interrupted)
    with pytest.raises(KeyboardInterrupt) as raised:
        nk.load(dense()).convert("onnx", check=False)
    assert len(raised.value._render_traceback_()) == 1  # which IPython shows in place of the traceback


def test_the_course_is_numbered_without_gaps():
    assert [int(path.name[:2]) for path in NOTEBOOKS] == list(range(1, max(len(NOTEBOOKS), 8) + 1))


@each_notebook
def test_is_committed_with_a_title_and_without_outputs(path):
    cells = nbformat.read(path, 4).cells
    assert cells[0].source.startswith("# ")
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


def test_the_tour_takes_a_model_of_your_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = [cell.source for cell in nbformat.read(NOTEBOOKS[0], 4).cells if cell.cell_type == "code"]
    variables = {"path": nk.load(dense()).save("own.onnx"), "samples": None}
    for cell in cells:
        if "nk.examples" not in cell:
            exec(cell, variables)
    assert nk.load("output/tour.tflite").inputs == variables["model"].inputs


@each_notebook
def test_runs(path, tmp_path, record_property):
    notebook = nbformat.read(path, 4)
    for package in ("torch", "transformers"):
        if any(f"import {package}" in cell.source for cell in notebook.cells) and not find_spec(package):
            pytest.skip(f"needs {package}")
    environment = {name: value for name, value in os.environ.items() if name not in SILENCERS}
    with memory_readings() as readings:
        NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute(
            env=environment
        )
    record_property("peak_megabytes", max(readings) // 10**6)
    assert max(readings) < BINDER_BYTES
    assert {entry.name for entry in tmp_path.iterdir()} <= {"output"}
    for cell in notebook.cells:
        outputs = cell.get("outputs", [])
        assert [output.text for output in outputs if output.get("name") == "stderr"] == [], cell.source
        assert len(json.dumps(outputs)) < OUTPUT_BYTES, cell.source
        assert sum(map(lines_of_text, outputs)) <= OUTPUT_LINES, cell.source
        failed = any(output.output_type == "error" for output in outputs)
        assert failed == ("raises-exception" in cell.metadata.get("tags", [])), cell.source

    computed = json.dumps([cell for cell in notebook.cells if cell.cell_type == "code"])
    text = " ".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert [figure for figure in FIGURE.findall(text) if figure not in computed] == []
