import os
from contextlib import ExitStack

import pytest
from playwright.sync_api import Error
from support import jupyter


@pytest.fixture(scope="module")
def browser():
    with ExitStack() as stack:
        try:
            launched = stack.enter_context(
                jupyter.browser(os.environ.get("NBCONVERT_KIT_BROWSER", "chromium"))
            )
        except Error:
            if os.environ.get("CI"):
                raise
            pytest.skip("No browser launches. Install Chromium, or run `playwright install chromium`.")
        yield launched


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with jupyter.serve(tmp_path_factory.mktemp("jupyter")) as running:
        yield running


@pytest.fixture
def open_notebook(browser, server):
    """Whatever a test does, no request may leave the server's prefix and no name may run as a script."""
    opened = []

    def open_notebook(cells, front_end="lab"):
        opened.append(jupyter.Notebook(browser, server, cells, front_end))
        return opened[-1]

    yield open_notebook
    for notebook in opened:
        notebook.close()
        assert notebook.foreign_requests == []
        assert notebook.alerts == []
