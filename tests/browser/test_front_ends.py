"""Real JupyterLab and Notebook 7, under a URL prefix, with every other host blocked.

Each test opens one page, which takes seconds, and so checks several things. The browser is Chromium, or with
NBCONVERT_KIT_BROWSER=firefox the system's Firefox.
"""

import os
import re

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect
from support.display import HOSTILE, chain, dense, hostile

import nbconvert_kit as nk

SHOW = "import nbconvert_kit as nk\nbench = nk.workbench({})\nbench"
SAME_OUTPUTS = """
import numpy as np
feeds = {{s.name: np.random.rand(*[n if isinstance(n, int) else 1 for n in s.shape]) for s in model.inputs}}
expected, actual = nk.load({!r}).run(feeds), model.run(feeds)
same = all(np.array_equal(expected[name], actual[name]) for name in expected)
print("same:", same, model is not bench.model)
"""
OVERLAPS = """(bench) => {
    const rows = ':is(.nk-bar, .nk-tabs, .nk-top > .nk-row, form)';
    const all = [...bench.querySelectorAll(`${rows} :is(button, select, input)`)];
    const controls = all.filter((control) => control.checkVisibility());
    const box = (element) => element.getBoundingClientRect();
    const isApart = (a, b) => a.right - 2 <= b.left || a.bottom - 2 <= b.top;
    const meet = (a, b) => a !== b && !isApart(box(a), box(b)) && !isApart(box(b), box(a));
    const isBad = (one) => box(one).right > box(bench).right || controls.some((other) => meet(one, other));
    return controls.filter(isBad).map((control) => control.outerHTML);
}"""


@pytest.fixture(scope="module")
def facenet(tmp_path_factory):
    return nk.examples.facenet(tmp_path_factory.mktemp("facenet"))


class Bench:
    def __init__(self, output):
        self.root = output.locator(".nk-bench")
        self.graph = self.root.frame_locator("iframe")
        self.status = self.root.get_by_role("status")
        self.stage = self.root.locator("[aria-current=step]")

    def click(self, name, tab=None):
        if tab:
            self.root.get_by_role("tab", name=tab).click()
        self.root.get_by_role("button", name=name, exact=True).first.click()


def test_netron_draws_in_a_cell_and_in_the_saved_notebook_with_no_kernel(open_notebook):
    start = "import nbconvert_kit as nk\nmodel = nk.load('dense.onnx')\nmodel.view(height=400)"
    notebook = open_notebook([start, "nk.workbench(model)"])
    onnx.save(dense(1000), notebook.path.with_name("dense.onnx"))
    netron = notebook.run(0).frame_locator("iframe")
    expect(netron.locator(".graph-node .node-item-type text")).to_have_text(["MatMul", "LeakyRelu", "Neg"])
    netron.get_by_role("button", name="LeakyRelu leaky").press("Enter")
    expect(netron.locator("#sidebar")).to_contain_text("0.25")
    notebook.command("apputils:change-theme", theme="JupyterLab Dark")
    expect(netron.locator("body")).to_have_css("background-color", "rgb(24, 25, 28)")
    notebook.command("apputils:change-theme", theme="JupyterLab Light")

    record = notebook.run(1).get_by_text("This is where it was left")
    notebook.output(1).get_by_role("tab", name="Edit").press("Enter")
    expect(notebook.output(1)).to_contain_text("Reorder")
    notebook.output(1).get_by_label("Find a name or operator").fill("Neg")
    notebook.page.keyboard.press("Enter")
    expect(notebook.output(1)).to_contain_text("1 node of this operator")
    expect(record).to_be_attached()
    expect(record).to_be_hidden()
    notebook.command("docmanager:save")
    assert notebook.path.stat().st_size < 300_000
    notebook.restart_kernel()
    expect(record).to_be_visible()
    expect(notebook.output(1).get_by_role("button")).to_have_count(0)
    notebook.stop_kernel()
    notebook.page.reload()
    expect(netron.locator(".graph-node")).to_have_count(3)
    expect(record).to_be_visible()
    expect(notebook.output(1)).to_contain_text("nk.load('dense.onnx')")


@pytest.mark.parametrize("front_end", ["lab", "notebook"])
def test_broken_facenet_to_a_saved_file_by_clicks(open_notebook, facenet, front_end):
    notebook = open_notebook([SHOW.format(""), "", ""], front_end)
    os.symlink(facenet, notebook.path.with_name(facenet.name))
    bench = Bench(notebook.run(0))
    bench.click(facenet.name)
    bench.root.locator(".nk-note", has_text="Switch").get_by_role("button", name=re.compile("^Show")).click()
    expect(bench.graph.locator(".graph-node.select[data-mark=marked]")).to_be_visible()

    bench.click("Apply the recommended fixes")
    expect(bench.status).to_contain_text("Done")
    repaired = bench.stage.text_content()
    bench.click("Undo")
    expect(bench.stage).not_to_have_text(repaired)
    bench.click("Redo")
    expect(bench.stage).to_have_text(repaired)

    bench.click("Convert and check", tab="Convert")
    bench.click("Cancel")
    expect(bench.status).to_contain_text("Cancelled")
    expect(bench.stage).to_have_text(repaired)
    bench.click("Convert and check")
    expect(bench.stage).to_contain_text(re.compile("TFLite.*agrees", re.DOTALL))
    expect(bench.root.get_by_alt_text("Plot of the comparison")).to_be_visible()
    expect(bench.graph.locator("body")).to_have_attribute("data-drawn", "TFLite")

    bench.click("Copy as code", tab="Save")
    expect(bench.root.get_by_role("button", name="Copied")).to_be_visible()
    code = notebook.page.evaluate("getSelection().toString()")
    bench.click("Save the model")
    expect(bench.status).to_contain_text("Saved")
    [saved] = notebook.path.parent.glob("*.tflite")
    expect(notebook.run(1, code + SAME_OUTPUTS.format(saved.name))).to_contain_text("same: True True")
    assert notebook.download(lambda: bench.click("Download the model")) == (saved.name, saved.read_bytes())

    bench.root.evaluate("(bench) => { bench.style.width = '520px'; }")
    assert bench.root.evaluate(OVERLAPS) == []


def test_uploads_over_a_slow_link_arrive_whole_and_hostile_names_stay_text(open_notebook, tmp_path):
    cells = [SHOW.format(""), "bench.model.find()", "bench.model.view()"]
    notebook = open_notebook(cells)
    model = hostile()  # larger than one message on Jupyter's socket may be
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(3_000_000, "f4"), "ballast"))
    onnx.save(model, tmp_path / "large.onnx")
    small = {"name": "small.onnx", "mimeType": "", "buffer": dense(700).SerializeToString()}
    bench = Bench(notebook.run(0))
    upload, header = bench.root.get_by_label("Upload a model"), bench.root.locator(".nk-top")
    expect(upload).to_be_attached()
    notebook.slow_down(0.1)

    upload.set_input_files(tmp_path / "large.onnx")
    expect(bench.status).to_contain_text(re.compile(r"Uploading large.onnx [\d.]+ MB of 12 MB"))
    bench.click("Cancel")
    expect(bench.status).to_contain_text("cancelled")
    upload.set_input_files(small)
    upload.set_input_files(small)  # the same name again, while the first is on its way
    expect(header).to_contain_text("2 Load small-2.onnx")
    stale = upload.element_handle()  # as if the file chooser were open while the panel is drawn again
    bench.click("Open…")
    expect(header).to_contain_text("Back to the model")
    assert stale.evaluate("(input) => !input.isConnected && input.onchange !== null")
    (tmp_path / "large.onnx").rename(tmp_path / f"{HOSTILE[0]}.onnx")
    upload.set_input_files(tmp_path / f"{HOSTILE[0]}.onnx")
    expect(header).to_contain_text(f"{HOSTILE[0]}.onnx")
    arrived = {path.name: path.read_bytes() for path in notebook.path.with_name("uploads").iterdir()}
    assert arrived.pop(f"{HOSTILE[0]}.onnx") == model.SerializeToString()
    assert arrived == {"small.onnx": small["buffer"], "small-2.onnx": small["buffer"]}

    expect(bench.graph.locator(".graph-input text")).to_have_text(HOSTILE[0] + HOSTILE[2])
    for name in HOSTILE:
        bench.graph.get_by_role("button", name=name).click()
        expect(bench.root.locator(".nk-title + code")).to_have_text(name)

    table = notebook.run(1)
    for name in HOSTILE:
        expect(table).to_contain_text(name)
    notebook.run(2).locator("iframe").scroll_into_view_if_needed()  # a frame is drawn once it is in sight
    netron = notebook.output(2).frame_locator("iframe")
    netron.get_by_role("button", name=HOSTILE[0]).click()
    expect(netron.locator("#sidebar")).to_contain_text(HOSTILE[0])
    expect(netron.locator("img")).to_have_count(0)
    expect(notebook.page.locator(".nk img, .nk mjx-container")).to_have_count(0)


def test_a_large_graph_opens_folded_and_the_keyboard_keeps_its_place(browser):
    names = [f"net/block{index // 200}/step{index}" for index in range(6000)]
    page = browser.new_page()
    page.set_content(nk.load(chain(names)).view()._repr_html_())
    netron = page.frame_locator("iframe")
    search, focused = netron.get_by_label("Find a name or operator"), netron.locator(":focus")
    expect(netron.locator(".graph-node")).to_have_count(30)
    expect(netron.locator("body")).to_have_attribute("data-drawn", "ONNX")
    search.focus()
    for key in ("Tab", "Tab", "ArrowDown"):  # past the button that folds
        page.keyboard.press(key)
    expect(focused).to_have_attribute("aria-label", re.compile("block1/"))
    page.keyboard.press("Enter")
    expect(netron.locator(".graph-node")).to_have_count(33)
    expect(focused).to_have_attribute("aria-label", re.compile("nodes 201"))
    for key in ("Shift+Tab", "Shift+Tab"):
        page.keyboard.press(key)
    expect(search).to_be_focused()

    search.fill("step4321")
    search.press("Enter")
    expect(netron.locator(".graph-node.select")).to_have_attribute("aria-label", "Sin net/block21/step4321")
    expect(netron.locator(".graph-node.select")).to_be_in_viewport()
    search.fill("y")
    search.press("Enter")
    expect(netron.locator("#nk-legend")).to_have_text("input or output · 1")
    page.close()
