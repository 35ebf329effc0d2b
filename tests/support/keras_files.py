"""Keras for tests, and small models in both of its generations."""

import os

import numpy as np

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import tf_keras

GENERATIONS = {2: tf_keras, 3: keras}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def seeded(model):
    """Positive values everywhere, so that variances are valid and batch norm is no identity."""
    random = np.random.default_rng(0)
    model.set_weights([random.uniform(0.1, 0.5, w.shape).astype(w.dtype) for w in model.get_weights()])
    return model


def convnet(api, **training):
    """With a nested model, a shared layer, an operation between layers, and two outputs."""
    layers = api.layers
    inner = api.Input((8, 8, 3), name="inner")
    x = layers.Conv2D(4, 3, 2, "same", name="conv")(inner)
    backbone = api.Model(inner, layers.BatchNormalization(name="norm")(x, **training), name="backbone")
    image, shared = api.Input((8, 8, 3), name="image"), layers.Dense(4, name="shared")
    x = layers.Dropout(0.5, name="drop")(shared(shared(backbone(image) - 1.0)), **training)
    pooled = layers.GlobalAveragePooling2D(name="pooled")(x)
    scores = layers.Dense(2, activation="hard_sigmoid", name="scores")(pooled)
    return seeded(api.Model(image, [scores, pooled]))


def chain(api):
    layers = [api.layers.Dense(3, activation="relu", name="hidden"), api.layers.Dense(2, name="out")]
    return seeded(api.Sequential([api.Input((4,), name="features"), *layers]))
