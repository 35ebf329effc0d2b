import threading
from types import SimpleNamespace

import IPython
import IPython.display

from nbconvert_kit.core import progress
from nbconvert_kit.display.progress import shown


def test_a_script_gets_no_listener():
    with shown("Converting"):
        assert progress.current.get() is None


def test_a_notebook_gets_a_bar_only_for_long_work_and_it_is_cleared(monkeypatch):
    bundles, opened = [], threading.Event()

    def display(bundle, **options):
        bundles.append(bundle)
        opened.set()
        return SimpleNamespace(update=lambda bundle, raw: bundles.append(bundle))

    monkeypatch.setattr(IPython, "get_ipython", lambda: SimpleNamespace(kernel=None))
    monkeypatch.setattr(IPython.display, "display", display)
    with shown("Quick"):
        pass
    assert bundles == []
    with shown("Converting"):
        progress.stage("<b>", 0.5)
        assert opened.wait(30)
    assert 'value="0.50"' in bundles[0]["text/html"]
    assert "Converting: &lt;b&gt;" in bundles[0]["text/html"]
    assert bundles[-1] == {"text/plain": ""}
