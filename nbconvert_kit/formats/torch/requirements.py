"""The packages that PyTorch models need, which are optional."""

from collections.abc import Sequence
from importlib.util import find_spec

from nbconvert_kit.core.errors import UnavailableError


def require_packages(work: str, packages: Sequence[str], extra: str = "torch") -> None:
    """`work` starts the message, as in "Loading this model". Nothing is imported."""
    for package in packages:
        if find_spec(package) is None:
            raise UnavailableError(f'{work} needs {package}: pip install "nbconvert-kit[{extra}]"')
