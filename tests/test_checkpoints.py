"""Checkpoints of format version 1 still load, and mean what they meant.

The files in `checkpoints/1` were written by jbn 0.1.0. Never write them again: a change of format
gets a folder of its own, and these must keep loading.
"""

from functools import partial
from pathlib import Path

import chex
import jax
import pytest
from flax import serialization, traverse_util
from layer_support import MAKERS, nnx

import jbn
from jbn import models
from jbn.testing import assert_close

FOLDER = Path(__file__).parent / "checkpoints" / "1"
CONV = {"features": 4, "kernel_size": (3, 2), "feature_group_count": 2, "precision": "highest"}
NORM = {"activation": "relu"}
LAYERS = {
    "BatchNorm": NORM,
    "Conv": CONV,
    "ConvBatchNorm": CONV | NORM | {"use_conv_bias": True},
}


def as_stored(variables):
    return variables if isinstance(variables, dict) else nnx.to_pure_dict(variables)


def restored(variables, stored):
    if isinstance(variables, dict):
        return serialization.from_state_dict(variables, stored)
    nnx.replace_by_pure_dict(variables, stored)
    return variables


def results(make, name, variables, x):
    """The output and the variables after a call, in each mode that the layer has."""
    found = {}
    for mode in ("training", "inference") if "Norm" in name else ("plain",):
        options = {"use_running_average": True} if mode == "inference" else {}
        y, after = make(jbn, name, x, **LAYERS[name], **options)[1](variables, x)
        found[mode] = {"y": y, "after": as_stored(after)}
    return found


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_loads_whole_and_gives_the_stored_results(make, name):
    stored = serialization.msgpack_restore(
        (FOLDER / f"{make.__name__}.{name}.msgpack").read_bytes()
    )
    variables, _ = make(jbn, name, stored["x"], **LAYERS[name])
    chex.assert_trees_all_equal_shapes_and_dtypes(as_stored(variables), stored["variables"])
    variables = restored(variables, stored["variables"])
    found = jax.jit(partial(results, make, name))(variables, stored["x"])
    assert_close(found, stored["results"])


def layout(name):
    images = jax.ShapeDtypeStruct((1, 32, 32, 3), "float32")
    variables = jax.eval_shape(getattr(models, name)().init, jax.random.key(0), images)
    flat = traverse_util.flatten_dict(variables, sep="/")
    return sorted(f"{path} {v.dtype} {'x'.join(map(str, v.shape))}" for path, v in flat.items())


@pytest.mark.parametrize("name", ["ResNet18", "ResNet50", "MobileNetV2"])
@pytest.mark.quick(0)
def test_a_model_has_the_stored_variables(name):
    assert layout(name) == (FOLDER / f"{name}.txt").read_text(encoding="utf-8").splitlines()
