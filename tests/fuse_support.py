"""Hand-written layers, and checks that the tests of `jbn.fuse` share."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params
from jax.interpreters import partial_eval as pe
from support import normal

import jbn
from jbn._src.dispatch import step_p

TOLERANCE = 1e-4

# Each program here runs once, so optimizing it would be most of the time.
compiled = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def conv(x, kernel, stride=1, axis=-1, **options):
    """The kernel is HWIO in either layout."""
    layout = "NCHW" if axis == 1 else "NHWC"
    options = {"dimension_numbers": (layout, "HWIO", layout), "precision": "highest"} | options
    return lax.conv_general_dilated(x, kernel.astype(x.dtype), (stride,) * 2, "SAME", **options)


def along(vector, axis):
    return jnp.expand_dims(vector, [i for i in range(4) if i != axis % 4])


def norm(x, scale, bias, axis=-1, axis_name=None):
    """Batch norm as Flax spells it."""
    wide, axes = x.astype("float32"), tuple(i for i in range(4) if i != axis % 4)
    mean, square = wide.mean(axes), jnp.square(wide).mean(axes)
    if axis_name:
        mean, square = lax.pmean(jnp.stack([mean, square]), axis_name)
    gain = lax.rsqrt(jnp.maximum(0, square - mean * mean) + 1e-5) * scale
    return ((wide - along(mean, axis)) * along(gain, axis) + along(bias, axis)).astype(x.dtype)


def layer_parameters(channels=4, side=3, seed=0):
    """A kernel, a scale of both signs and a bias."""
    kernel = normal((side, side, channels, channels), seed=seed + 1, std=channels**-0.5 / side)
    scale = normal(channels, seed=seed + 2, mean=np.resize([1, -1], channels), std=0.2)
    return kernel, scale, normal(channels, seed=seed + 3, std=0.5)


def layer(parameters, x, activation=jax.nn.relu, axis=-1, axis_name=None):
    kernel, scale, bias = parameters
    return activation(norm(conv(x, kernel, axis=axis), scale, bias, axis, axis_name))


def equations(fn, *args):
    """Those that `fn(*args)` needs, at any depth."""

    def walk(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in jaxprs_in_params(equation.params):
                yield from walk(inner)

    jaxpr = jax.make_jaxpr(fn)(*args).jaxpr
    return list(walk(pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]))


def calls(fn, *args):
    return [e.params["call"] for e in equations(fn, *args) if e.primitive is step_p]


def steps(fn, *args):
    """How often `fn(*args)` takes each step, on each shape."""
    return collections.Counter((call.name, call.program.shapes) for call in calls(fn, *args))


def convolutions(fn, *args):
    """The operation that runs each convolution of `fn(*args)`."""
    found = [c.caller.operation for c in calls(fn, *args) if "convolution" in c.name]
    return found + ["lax"] * count("conv_general_dilated", fn, *args)


def count(primitive, fn, *args):
    return sum(equation.primitive.name == primitive for equation in equations(fn, *args))


TRAINS, INFERS = "conv_batch_norm_train", "conv_batch_norm_infer"


def with_gradients(fn):
    """`fn`'s results, and its gradients for a fixed cotangent that has a mean."""

    def both(*args):
        results, pull_back = jax.vjp(fn, *args)
        cotangent = jax.tree.map(
            lambda y: y * 0 + normal(y.shape, y.dtype, seed=7, mean=0.3), results
        )
        return results, pull_back(cotangent)

    return both


def error(actual, expected):
    """The relative error of two pytrees, each taken as one vector. Their types must agree."""
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    return distance(actual, expected)


def distance(actual, expected):
    actual, expected = (
        np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in jax.tree.leaves(tree)])
        for tree in (actual, expected)
    )
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


def assert_same(fn, *args, fused=None, tolerance=TOLERANCE):
    """`fused`, by default `jbn.fuse(fn)`, has the values and the gradients of `fn`."""
    actual, expected = (compiled(with_gradients(f))(*args) for f in (fused or jbn.fuse(fn), fn))
    assert error(actual[0], expected[0]) < tolerance
    assert error(actual[1], expected[1]) < tolerance
