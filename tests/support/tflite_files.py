"""TFLite files that none of our converters made: written by hand, or by TensorFlow's own converter."""

import copy

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from support.onnx_text import normal

from nbconvert_kit.formats.tflite.pack import pack
from nbconvert_kit.formats.tflite.schema import TENSOR_TYPES, fb

WITHOUT_XNNPACK = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES


def options(kind, **fields):
    return getattr(fb.BuiltinOptions, f"{kind}Options"), getattr(fb, f"{kind}OptionsT")(**fields)


class Sketch:
    """Tensors are indices; an array among an operator's inputs becomes a constant."""

    def __init__(self):
        self.graph = fb.SubGraphT(tensors=[], operators=[], inputs=[], outputs=[])
        self.model = fb.ModelT(version=3, subgraphs=[self.graph], buffers=[fb.BufferT()], operatorCodes=[])

    def subgraph(self):
        inner = copy.copy(self)
        inner.graph = fb.SubGraphT(tensors=[], operators=[], inputs=[], outputs=[])
        self.model.subgraphs.append(inner.graph)
        return inner

    def tensor(self, name, shape, dtype="float32", **fields):
        table = fb.TensorT(name=name, shape=[abs(size) for size in shape], type=TENSOR_TYPES[np.dtype(dtype)])
        table.shapeSignature = list(shape) if -1 in shape else None
        vars(table).update(fields)
        self.graph.tensors.append(table)
        return len(self.graph.tensors) - 1

    def input(self, name, shape, dtype="float32", **fields):
        self.graph.inputs.append(self.tensor(name, shape, dtype, **fields))
        return self.graph.inputs[-1]

    def constant(self, value, shape=None, **fields):
        self.model.buffers.append(fb.BufferT(data=value))
        number = len(self.model.buffers) - 1
        return self.tensor(f"constant_{number}", shape or value.shape, value.dtype, buffer=number, **fields)

    def add(self, op, inputs, outputs, settings=(0, None), custom=None):
        number = getattr(fb.BuiltinOperator, op, fb.BuiltinOperator.CUSTOM)
        code = fb.OperatorCodeT(builtinCode=number, deprecatedBuiltinCode=min(number, 127), version=1)
        code.customCode = op if number == fb.BuiltinOperator.CUSTOM else None
        inputs = [self.constant(x) if isinstance(x, np.ndarray) else -1 if x is None else x for x in inputs]
        table = fb.OperatorT(opcodeIndex=len(self.model.operatorCodes), inputs=inputs, outputs=outputs)
        table.builtinOptionsType, table.builtinOptions = settings
        table.customOptions = None if custom is None else np.frombuffer(custom, np.uint8)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(table)
        return next(iter(outputs), None)

    def save(self, path, *outputs):
        self.graph.outputs = list(outputs)
        pack(self.model).copy_to(path)
        return path


def lstm_file(path, clip=0.0, time_major=False, coupled=False, peepholes=False, width=4):
    sketch, seeds = Sketch(), iter(range(99))

    def some(count, *shape):
        return [None if coupled and not n else normal(*shape, seed=next(seeds)) for n in range(count)]

    batch = 12 if time_major else 2
    weights = [*some(4, 4, 3), *some(4, 4, width), *(some(3, 4) if peepholes else [None] * 3), *some(4, 4)]
    projection = [normal(width, 4), normal(width)] if width != 4 else [None, None]
    states = [sketch.tensor(name, (batch, n), isVariable=True) for name, n in (("h", width), ("c", 4))]
    settings = options(
        "UnidirectionalSequenceLSTM", fusedActivationFunction=4, cellClip=clip, timeMajor=time_major
    )
    inputs = [sketch.input("x", (2, 12, 3)), *weights, *projection, *states, *[None] * 4]
    y = sketch.add("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [sketch.tensor("y", (2, 12, width))], settings)
    return sketch.save(path, y)


def exported(path, function, *specs, **settings):
    """`specs` are shapes of float32 inputs, or tf.TensorSpecs; `settings` go on the converter."""
    import tensorflow as tf

    module = tf.Module()
    specs = [spec if isinstance(spec, tf.TensorSpec) else tf.TensorSpec(spec) for spec in specs]
    module.call = tf.function(function, input_signature=specs, autograph=False)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([module.call.get_concrete_function()], module)
    for name, value in settings.items():
        setattr(converter.target_spec if name.startswith("supported") else converter, name, value)
    path.write_bytes(converter.convert())
    return path


def in_litert(path, **feeds):
    """The signature's results, from LiteRT itself."""
    return Interpreter(str(path)).get_signature_runner()(**feeds)
