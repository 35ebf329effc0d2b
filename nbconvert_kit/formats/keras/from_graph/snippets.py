"""The classes and functions that Keras scripts hold word for word."""

REPEAT_FOR_BATCH = '''
@keras.saving.register_keras_serializable()
class RepeatForBatch(layers.Layer):
    """Repeats `x`, which holds one sample, as often as `batch` has samples."""

    def compute_output_spec(self, x, batch):
        return keras.KerasTensor((None, *x.shape[1:]), x.dtype)

    def call(self, x, batch):
        return ops.broadcast_to(x, (ops.shape(batch)[0], *x.shape[1:]))
'''
WEIGHT = '''
@keras.saving.register_keras_serializable()
class Weight(layers.Layer):
    """A weight of its own. Its input only gives it a place in the graph."""

    def __init__(self, shape, initializer="zeros", value_type="float32", **kwargs):
        super().__init__(**kwargs)
        self.value = self.add_weight(
            shape, initializer, value_type, trainable=self.trainable, autocast=False
        )

    def compute_output_spec(self, _):
        return keras.KerasTensor(self.value.shape, self.value.dtype)

    def call(self, _):
        return ops.convert_to_tensor(self.value)
'''
RESTORE = """
def restore(chosen_layers, path=None):
    with np.load(path or Path(__file__).with_suffix(".npz")) as saved:
        for layer in chosen_layers:
            for index, weight in enumerate(layer.weights):
                weight.assign(saved[f"{layer.name}/{index}"])
"""
BUILD_WITH_CONSTANTS = '''
def build(path=None):
    """The network with fresh weights. Only its constants are read from the file."""
    model = network()
    restore([layer for layer in model.layers if not layer.trainable], path)
    return model
'''
LOAD = '''
def load(path=None):
    """The network with its saved weights."""
    model = {}()
    restore(model.layers, path)
    return model
'''
