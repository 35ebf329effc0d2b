import os
from contextlib import ExitStack

import pytest
from playwright.sync_api import Error
from support import jupyter


@pytest.fixture(scope="module")
def notebook_factory(tmp_path_factory):
    with ExitStack() as stack:
        try:
            browser = stack.enter_context(jupyter.chromium())
        except Error:
            if os.environ.get("CI"):
                raise
            pytest.skip("No Chromium launches. Install it, or run `playwright install chromium`.")
        server = stack.enter_context(jupyter.serve(tmp_path_factory.mktemp("jupyter")))
        yield lambda *args: jupyter.Notebook(browser, server, *args)


@pytest.fixture
def open_notebook(notebook_factory):
    """Whatever a test does, no request may leave the server's prefix and no name may run as a script."""
    opened = []

    def open_notebook(cells, front_end="lab"):
        opened.append(notebook_factory(cells, front_end))
        return opened[-1]

    yield open_notebook
    for notebook in opened:
        notebook.close()
        assert notebook.foreign_requests == []
        assert notebook.alerts == []
