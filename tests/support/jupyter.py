"""A real Jupyter server, and notebooks opened on it in a browser."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

PREFIX = "/user/someone/"  # as SageMaker and Binder serve it
LAPTOP = {"width": 1366, "height": 900}
PATIENCE_MS = 60_000
CATCH_LINK = "() => { HTMLAnchorElement.prototype.click = function () { window.caughtLink = this; }; }"
READ_LINK = "async () => [caughtLink.download, [...(await (await fetch(caughtLink.href)).bytes())]]"
SLOW_LINK = """(delay) => {
    const send = WebSocket.prototype.send;
    let line = Promise.resolve();
    WebSocket.prototype.send = function (data) {
        line = line.then(() => new Promise((done) => setTimeout(done, delay)));
        line.then(() => send.call(this, data));
    };
}"""


@dataclass
class Server:
    url: str
    token: str
    root: Path


@contextlib.contextmanager
def serve(home):
    """JupyterLab and Notebook 7 on one free local port, with settings of their own."""
    root, token = home / "root", secrets.token_hex()
    root.mkdir()
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
        f"--ServerApp.base_url={PREFIX}",
        f"--ServerApp.root_dir={root}",
        f"--IdentityProvider.token={token}",
        "--LabApp.expose_app_in_browser=True",
        "--JupyterNotebookApp.expose_app_in_browser=True",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    quiet = home / "JUPYTER_CONFIG_DIR/lab/user-settings/@jupyterlab/apputils-extension"
    quiet.mkdir(parents=True)
    (quiet / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    environment = {**os.environ, **{name: str(home / name) for name in folders}}
    with (home / "log").open("w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        while "is running at" not in (home / "log").read_text():
            assert process.poll() is None, (home / "log").read_text()
            time.sleep(0.2)
        port = json.loads((home / f"JUPYTER_RUNTIME_DIR/jpserver-{process.pid}.json").read_text())["port"]
        yield Server(f"http://127.0.0.1:{port}{PREFIX}", token, root)
    finally:
        process.terminate()
        process.wait()


@contextlib.contextmanager
def browser(name="chromium"):
    """The system's Chromium or else Playwright's, or the system's Firefox. It resolves no host name."""
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        if name == "firefox":  # a stock Firefox is driven over WebDriver BiDi
            path = shutil.which("firefox-esr") or shutil.which("firefox")
            blocked = {"network.dns.disabled": True}
            yield playwright.firefox.launch(
                channel="moz-firefox", executable_path=path, firefox_user_prefs=blocked
            )
        else:
            blocked = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
            yield playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=[blocked, "--disable-gpu"]
            )


class Notebook:
    """A new notebook with these cells, open in "lab" or in "notebook"."""

    def __init__(self, browser, server, cells, front_end="lab"):
        self.server, self.name = server, f"{secrets.token_hex(3)}/conversion.ipynb"
        self.path = server.root / self.name
        self.path.parent.mkdir()
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        sources = [nbformat.v4.new_code_cell(cell) for cell in cells]
        nbformat.write(nbformat.v4.new_notebook(cells=sources, metadata=kernel), self.path)
        self.context = browser.new_context(viewport=LAPTOP, color_scheme="null")
        self.context.set_default_timeout(PATIENCE_MS)
        self.requests, self.alerts = [], []
        self.context.on("request", lambda request: self.requests.append(request.url))
        self.page = self.context.new_page()
        self.page.on("websocket", lambda socket: self.requests.append(socket.url.replace("ws", "http", 1)))
        self.page.on("dialog", self._answer)
        place = f"lab/workspaces/{secrets.token_hex(3)}/tree" if front_end == "lab" else "notebooks"
        self.page.goto(f"{server.url}{place}/{self.name}?token={server.token}")
        self.wait_for_kernel()

    def _answer(self, dialog):
        if dialog.type != "beforeunload":
            self.alerts.append(dialog.message)
        dialog.accept()

    def wait_for_kernel(self):
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        self.page.wait_for_function(f"{kernel}?.status === 'idle'", polling=200)

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([n, a]) => { await jupyterapp.commands.execute(n, a); }", [name, arguments]
        )

    def run(self, index, source=None):
        """Run a cell, with another source if given, and return its output area."""
        self.page.evaluate(
            """([index, source]) => {
                const notebook = jupyterapp.shell.currentWidget.content;
                notebook.activeCellIndex = index;
                if (source) notebook.activeCell.model.sharedModel.setSource(source);
            }""",
            [index, source],
        )
        self.command("notebook:run-cell")
        return self.output(index)

    def output(self, index):
        return self.page.locator(f'.jp-Cell[data-windowed-list-index="{index}"] .jp-OutputArea')

    def slow_down(self, seconds):
        """From now on, each message to the kernel takes this long, one after another."""
        self.page.evaluate(SLOW_LINK, 1000 * seconds)

    def download(self, start):
        """The name and the bytes of the file that `start()` downloads."""
        if self.context.browser.browser_type.name == "chromium":
            with self.page.expect_download() as download:
                start()
            return download.value.suggested_filename, download.value.path().read_bytes()
        self.page.evaluate(CATCH_LINK)  # Playwright sees no download in a stock Firefox
        start()
        self.page.wait_for_function("window.caughtLink", polling=200)
        name, content = self.page.evaluate(READ_LINK)
        return name, bytes(content)

    def restart_kernel(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")

    def stop_kernel(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")

    @property
    def foreign_requests(self):
        return [url for url in self.requests if not url.startswith((self.server.url, "blob:", "data:"))]

    def close(self):
        self.stop_kernel()
        self.context.close()
