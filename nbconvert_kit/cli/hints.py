"""Messages give their next steps in Python. This gives the options that do the same."""

import ast
import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice

from nbconvert_kit.core.text import table
from nbconvert_kit.inspect.literals import NOT_A_LITERAL, parse_literal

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
    "model.convert('tflite').profile()": "--to tflite",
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

_CALL = re.compile(r"\bnk\.(?P<function>load|photos|fixes\.\w+)\(")
_MOST_BRACKETS = 20
"""How many closing brackets are tried as the end of a call."""
_PLAIN_NAME = re.compile(r"[^-=][^=]*")
"""One that can follow --input or --output."""


def options_for(message: str, usage: str, typed: Collection[str]) -> str:
    """The options that do what the message advises; empty if there are none.

    A call with all its values becomes a line to paste. For other advice, the option is named unless it is
    among the words that were `typed`. `usage` shows which options the command takes.
    """
    flags = set(re.findall(r"--[\w-]+", usage))
    lines = []
    known = {word.partition("=")[0] for word in typed}
    untranslated = message
    for call, words in _translated_calls(message):
        if words and words[0] in flags:
            lines.append("  " + " ".join(map(_quoted, words)))
            known.update(words)
            untranslated = untranslated.replace(call, "...")

    rows = []
    for python, option in _OPTIONS.items():
        flag = option.split()[0]
        if flag in flags - known and re.search(rf"\b{re.escape(python)}", untranslated):
            rows.append((python.rstrip("(."), "is", option))
    if not lines and re.search(r"model\.convert\(.onnx.\)", message):
        rows.append(('model.convert("onnx")', "is", "nbconvert-kit convert MODEL model.onnx, run first"))
    if rows:
        lines.append(table(rows, indent=2))
    return "\n".join(["On the command line:", *dict.fromkeys(lines)]) if lines else ""


def _translated_calls(message: str) -> Iterator[tuple[str, list[str]]]:
    """Each call of `nk.load`, `nk.photos` or a fix that leaves no value to fill in, and its options."""
    for start in _CALL.finditer(message):
        with suppress(*NOT_A_LITERAL):
            text, call = _call_at_start(message[start.start() :])
            yield text, _words(start["function"], call)


def _call_at_start(message: str) -> tuple[str, ast.Call]:
    for bracket in islice(re.finditer(r"\)", message), _MOST_BRACKETS):
        text = message[: bracket.end()]
        with suppress(SyntaxError):
            call = ast.parse(text, mode="eval").body
            if isinstance(call, ast.Call):
                return text, call
    raise SyntaxError("the call has no end")


def _words(function: str, call: ast.Call) -> list[str]:
    if function.startswith("fixes."):
        return ["--fix", _fix(call)]
    words = []
    for keyword in call.keywords:
        name, value = str(keyword.arg), keyword.value
        words += _load_option(name, value) if function == "load" else ["--photos", _setting(name, value)]
    return words


def _value(node: ast.expr) -> object:
    if any(isinstance(part, ast.Constant) and part.value is ... for part in ast.walk(node)):
        raise ValueError("it is left to be filled in")
    return parse_literal(node)


def _fix(call: ast.Call) -> str:
    for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
        _value(argument)
    return ast.unparse(call).removeprefix("nk.fixes.").removesuffix("()")


def _setting(name: str, node: ast.expr) -> str:
    _value(node)
    return f"{name}={ast.unparse(node)}"


def _load_option(name: str, node: ast.expr) -> list[str]:
    value = _value(node)
    if name == "trust" and value is True:
        return ["--trust"]
    if name == "cache_length":
        return ["--cache-length", str(value)]
    if name in ("inputs", "outputs") and isinstance(value, list | dict):
        shapes = value if isinstance(value, dict) else dict.fromkeys(value)
        if all(map(_PLAIN_NAME.fullmatch, shapes)):
            flag = "--input" if name == "inputs" else "--output"
            return [word for item in shapes.items() for word in (flag, _tensor(*item))]
    return ["--load", _setting(name, node)]


def _tensor(name: str, shape: list[int | str | None] | None) -> str:
    if shape is None:
        return name
    sizes = [str(size) if isinstance(size, int) else "?" for size in shape]
    return f"{name}={','.join(sizes)}"


def _quoted(word: str) -> str:
    """For a shell. Double quotes read better around Python's strings, where they keep all text as text."""
    if "'" in word and not re.search(r'["$`\\!]', word):
        return f'"{word}"'
    return shlex.quote(word)
