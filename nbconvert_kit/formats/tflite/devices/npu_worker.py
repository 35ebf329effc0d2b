"""Runs Vela, Arm's compiler for its Ethos-U NPUs. Imported in a worker only."""

import shutil
import tempfile
from pathlib import Path

from ethosu.vela import __version__, vela

from nbconvert_kit.core.errors import ModelError
from nbconvert_kit.formats.tflite.devices.native_log import native_log

_NPU = "ethos-u55-256"
"""It has the fewest operators, and is Vela's default."""
_LOG_LINES_SHOWN = 3


def compile_model(source: Path, destination: Path) -> str:
    """Returns the name of the compiler and the NPU."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = [str(source), "--accelerator-config", _NPU, "--output-dir", folder]
        status, log = native_log(lambda: vela.main(arguments))
        compiled = next(Path(folder).glob("*.tflite"), None)
        if status or compiled is None:
            raise ModelError(
                f"Arm's compiler refuses the file: {' '.join(log.splitlines()[-_LOG_LINES_SHOWN:])}"
            )
        shutil.copyfile(compiled, destination)
    return f"Arm's compiler (Vela {__version__}, for {_NPU})"
