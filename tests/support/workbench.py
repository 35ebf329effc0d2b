"""A user of the workbench without a browser: controls are found in its HTML, and used as the page would."""

import json
import threading
from html.parser import HTMLParser
from types import SimpleNamespace

from support.display import Page, marked, unpack

import nbconvert_kit as nk
from nbconvert_kit.widgets.panels import TABS


class Controls(HTMLParser):
    """The buttons and selects of a panel. Each has its attributes, its "text" and its "form"."""

    def __init__(self, html):
        super().__init__()
        self.all, self._form, self._open = [], None, None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        control = {**dict(attributes), "tag": tag, "text": "", "form": self._form}
        if tag == "form":
            self._form = {**control, "fields": []}
        elif tag == "option":
            select = self.all[-1]
            if "selected" in control or "value" not in select:
                select["value"] = control.get("value")
        elif tag in ("button", "select", "input"):
            self.all.append(control)
            self._open = control if tag == "button" else None
            if self._form and tag != "button" and "name" in control and "data-action" not in control:
                self._form["fields"].append(control)

    def handle_endtag(self, tag):
        if tag == "form":
            self._form = None
        if tag == "button":
            self._open = None

    def handle_data(self, data):
        if self._open:
            self._open["text"] = " ".join(f"{self._open['text']} {data}".split())


def form_values(form, typed):
    """As `panel.js` collects them. A checkbox is "typed" as True or False."""
    values = json.loads(form["data-with"])
    assert typed.keys() <= {field["name"] for field in form["fields"]}, "the form has no such field"
    for field in form["fields"]:
        name = field["name"]
        value = typed.get(name, field.get("value", ""))
        if field.get("type") == "checkbox":
            if not typed.get(name, "checked" in field):
                continue
            value = "on"
        if "data-list" in field:
            values[field["data-list"]].append(name)
        elif "data-group" in field:
            values[field["data-group"]][name] = value
        else:
            values[name] = value
    return values


class User:
    def __init__(self, source=None):
        self.bench = nk.workbench(source)
        self.replies = []
        self.waits = True

    def page(self, panel):
        if panel in (*TABS, "open"):
            self.send("show_tab", name=panel)
        return Page(self.bench._panels[panel].html)

    def reads(self, panel):
        return " ".join(self.page(panel).text.split())

    def controls(self, panel):
        self.page(panel)
        return Controls(self.bench._panels[panel].html).all

    def send(self, action, buffers=(), **values):
        wants_reply = action in ("begin_upload", "upload_piece", "download", "download_piece")
        sender = SimpleNamespace(send=lambda *reply: self.replies.append(reply))
        self.bench._on_message(
            sender, {"action": action, "values": values, "wants_reply": wants_reply}, buffers
        )
        self.wait()

    def wait(self):
        for thread in threading.enumerate():
            if self.waits and thread.name == "workbench step":
                thread.join()

    def click(self, panel, label, nth=0, **typed):
        """The button whose text or label starts so. `typed` goes into the fields of its form first."""
        buttons = [control for control in self.controls(panel) if control["tag"] == "button"]
        button = [b for b in buttons if b.get("aria-label", b["text"]).startswith(label)][nth]
        if "data-action" in button:
            self.send(button["data-action"], **json.loads(button["data-with"]))
        else:
            self.send(button["form"]["data-action"], **form_values(button["form"], typed))

    def choose(self, panel, name, value):
        [select] = [control for control in self.controls(panel) if control.get("name") == name]
        self.send(select["data-action"], **{name: value})

    def convert(self, target, **typed):
        self.choose("convert", "target", target)
        self.click("convert", "Convert and check", **typed)

    def edit(self, subject, title, **typed):
        self.send("inspect", name=subject)
        nth = [offer.title for offer in nk.fixes.offers(self.bench.model, subject)].index(title)
        self.click("edit", "Apply", nth, **typed)

    @property
    def marks(self):
        return marked(*map(unpack, self.bench._graph.drawing))
