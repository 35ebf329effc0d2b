"""Messages give their next steps in Python. This names the option that stands for each."""

import re
from collections.abc import Container

from nbconvert_kit.core.text import table

_OPTIONS = {
    "inputs=": "--input NAME=1,3,224,224",
    "outputs=": "--output NAME",
    "member=": "--member NAME",
    "signature=": "--signature NAME",
    "model.signatures": "--signature NAME",
    "nk.combine(": "--with NAME=FILE",
    "trust=True": "--trust",
    "cache_length=": "--cache-length TOKENS",
    "max_new_tokens=": "--max-new-tokens COUNT",
    "model.patch()": "--patch",
    "nk.fixes.": '--fix "NAME(ARGUMENTS)"',
    "samples=": "--samples PATH",
    "nk.photos": "--photos NAME=VALUE, beside --samples FOLDER",
    "model.preprocess": "--texts FILE",
    "nk.recorded": "--recorded INPUTS.npz OUTPUTS.npz",
    "truth=": "--truth FILE",
    "precision=": "--precision NAME",
    "max_error=": "--max-error SHARE",
    "min_agreement=": "--min-agreement SHARE",
    "device=": "--device NAME",
    "layout=": "--layout NAME",
    "labels=": "--labels FILE",
    "layers=True": "--layers",
    "check=False": "--no-check",
    "tune=False": "--no-tune",
}
_LOAD_KEYWORDS = ("checkpoint", "encoder_length", "free", "prefill_length", "storage_options", "weights")
_CONVERT_KEYWORDS = ("images", "keep_float32", "metadata", "opset")
_OPTIONS |= {f"{name}=": f"--load {name}=VALUE" for name in _LOAD_KEYWORDS}
_OPTIONS |= {f"{name}=": f"--set {name}=VALUE" for name in _CONVERT_KEYWORDS}


def options_for(message: str, flags: Container[str]) -> str:
    """The options among `flags` that do what the message advises; empty if there are none."""
    rows = []
    for python, usage in _OPTIONS.items():
        flag = usage.split()[0]
        if flag in flags and re.search(rf"\b{re.escape(python)}", message):
            rows.append((python.rstrip("(."), "is", usage))
    return f"On the command line:\n{table(rows, indent=2)}" if rows else ""
