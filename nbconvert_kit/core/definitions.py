"""The source of a user's own functions, for code that is to run in a fresh kernel."""

import inspect
import textwrap
import types
from collections.abc import Iterable, Iterator

from nbconvert_kit.core.code import literal


def definitions(functions: Iterable[object]) -> list[str]:
    """Statements that define these functions, each after the modules, functions and numbers that it uses."""
    statements: dict[str, str] = {}
    for function in functions:
        _define(getattr(function, "__name__", "function"), function, statements)
    return list(statements.values())


def _define(name: str, value: object, statements: dict[str, str]) -> None:
    if name in statements or name == "nk":
        return
    if isinstance(value, types.FunctionType) and value.__module__ == "__main__":
        statements[name] = ""  # it may call itself
        for used in _global_names(value.__code__):
            if used in value.__globals__:
                _define(used, value.__globals__[used], statements)
        del statements[name]
        statements[name] = _source(name, value)
    else:
        statements[name] = _import_or_assignment(name, value)


def _global_names(code: types.CodeType) -> Iterator[str]:
    import dis

    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _source(name: str, function: types.FunctionType) -> str:
    if function.__name__ != name or function.__closure__:
        return _reminder(name)
    try:
        return f"\n{textwrap.dedent(inspect.getsource(function)).rstrip()}\n"
    except OSError:  # it was typed at a prompt that keeps no source
        return _reminder(name)


def _import_or_assignment(name: str, value: object) -> str:
    """Only numbers are spelled out: text may be a secret, and an array a sample."""
    if isinstance(value, types.ModuleType):
        return f"import {name}" if value.__name__ == name else f"import {value.__name__} as {name}"
    if isinstance(value, int | float):
        return f"{name} = {literal(value)}"
    home = getattr(value, "__module__", None) or "__main__"
    if home != "__main__" and getattr(value, "__qualname__", None) == name:
        return f"from {home} import {name}"
    return _reminder(name)


def _reminder(name: str) -> str:
    return f"# Define {name if name.isidentifier() else 'the function'} here, as in your notebook."
