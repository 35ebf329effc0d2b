"""What to feed exposed state in the first call, kept as JSON in the file's metadata.

It reads `{signature: {input: nested lists}}`, in real numbers even where the input is quantized.
"""

import json
from collections.abc import Mapping

import numpy as np

from nbconvert_kit.core.signatures import DEFAULT_SIGNATURE
from nbconvert_kit.core.specs import Array, Feeds
from nbconvert_kit.formats.tflite.ports import Interface, Port
from nbconvert_kit.formats.tflite.schema import SchemaObject, text_of

ENTRY = "nbconvert_kit.initial_state"


def written(by_signature: Mapping[str, Feeds]) -> bytes:
    return json.dumps(by_signature, default=np.ndarray.tolist).encode()


def read(root: SchemaObject, interface: Interface) -> Feeds:
    """That of one signature. `root` is an `fb.Model`."""
    for entry in map(root.Metadata, range(root.MetadataLength())):
        if text_of(entry.Name()) == ENTRY:
            by_signature = json.loads(bytes(root.Buffers(entry.Buffer()).DataAsNumpy()))
            state = _checked(_checked(by_signature).get(interface.signature or DEFAULT_SIGNATURE, {}))
            ports = [port for port in interface.inputs if port.spec.name in state]
            return {port.spec.name: _array_for(port, state[port.spec.name]) for port in ports}
    return {}


def _array_for(port: Port, values: object) -> Array:
    array = np.array(values)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"its metadata {ENTRY} holds no numbers for {port.spec.name!r}")
    return array.astype(np.float32 if port.quantization else port.spec.dtype)


def _checked(parsed: object) -> dict[str, object]:
    if not isinstance(parsed, dict):
        raise ValueError(f"its metadata {ENTRY} is not by signature and input")
    return parsed
