"""How soon JupyterLab shows a model's graph, and what a view adds to the saved notebook.

python benchmarks/first_graph.py MODEL
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from measure import table

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import jupyter

RUNS = 3
CELLS = {"`model.view()`": "model.view()", "`nk.workbench(model)`": "nk.workbench(model)"}


def first_graph(notebook: jupyter.Notebook) -> tuple[float, float, float]:
    """Seconds to load, seconds from then until the graph is drawn, and kB in the saved notebook."""
    start = time.perf_counter()
    notebook.run(0)
    loaded = time.perf_counter()
    notebook.run(1).frame_locator("iframe").locator("body[data-drawn]").wait_for()
    drawn = time.perf_counter()
    notebook.command("docmanager:save")
    notebook.close()
    return loaded - start, drawn - loaded, notebook.path.stat().st_size / 1000


def main(model: Path) -> None:
    load = f"import nbconvert_kit as nk; model = nk.load({str(model.resolve())!r})"
    rows = []
    with (
        tempfile.TemporaryDirectory() as home,
        jupyter.serve(Path(home)) as server,
        jupyter.browser() as browser,
    ):
        for title, cell in CELLS.items():
            runs = [first_graph(jupyter.Notebook(browser, server, [load, cell])) for _ in range(RUNS)]
            loads, draws, sizes = zip(*runs, strict=True)
            spread = f"{statistics.median(draws):.2f} ({min(draws):.2f} to {max(draws):.2f})"
            rows.append([title, f"{statistics.median(loads):.2f}", spread, f"{max(sizes):.0f}"])
    print(table(["in a new kernel", "import and load, s", "then to the first graph, s", "saved, kB"], rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
