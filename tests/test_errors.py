"""Bad arguments fail at trace time, with a message that names the argument and what it got."""

from functools import partial

import jax
import numpy as np
import pytest

import jbn
from jbn import activations


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


X, PER_CHANNEL = ones(2, 5, 3), ones(3)
MOMENTS = jbn.Moments(PER_CHANNEL, PER_CHANNEL, PER_CHANNEL)
RUNNING = jbn.RunningStats(PER_CHANNEL, PER_CHANNEL)
OTHER_MOMENTS = jbn.Moments(ones(1), ones(1), ones(1))

GOOD_ARGUMENTS = {
    jbn.moments: {"x": X},
    jbn.batch_norm_train: {"x": X},
    jbn.batch_norm_infer: {"x": X, "mean": PER_CHANNEL, "var": PER_CHANNEL},
    jbn.batch_norm_backward: {"dy": X, "x": X},
    jbn.update_running: {"running": RUNNING, "moments": MOMENTS, "decay": 0.9},
    jbn.merge_moments: {"a": MOMENTS, "b": MOMENTS},
}
TRAINING = [jbn.batch_norm_train, jbn.batch_norm_backward]
NORMALIZING = [*TRAINING, jbn.batch_norm_infer]
REDUCING = [*TRAINING, jbn.moments]
ON_TENSORS = [*NORMALIZING, jbn.moments]

# The functions, the argument, a bad value, and what the message must show of that value.
BAD_ARGUMENTS = [
    (ON_TENSORS, "x", ones(3), "(3,)"),
    (ON_TENSORS, "x", ones(2, 5, 3, dtype="int32"), "int32"),
    (ON_TENSORS, "x", ones(2, 5, 3, dtype="complex64"), "complex64"),
    (ON_TENSORS, "x", ones(2, 5, 3, dtype="float8_e4m3fn"), "float8_e4m3fn"),
    (ON_TENSORS, "axis", 3, "3"),
    (ON_TENSORS, "axis", -4, "-4"),
    (ON_TENSORS, "axis", (2, -1), "-1"),
    (ON_TENSORS, "axis", 1.5, "1.5"),
    (ON_TENSORS, "axis", None, "None"),
    (ON_TENSORS, "implementation", "cudnn", "cudnn"),
    (NORMALIZING, "scale", ones(5), "(5,)"),
    (NORMALIZING, "scale", ones(1), "(1,)"),
    (NORMALIZING, "scale", ones(), "()"),
    (NORMALIZING, "scale", ones(3, 1, 1), "(3, 1, 1)"),
    (NORMALIZING, "scale", ones(3, dtype="complex64"), "complex64"),
    (NORMALIZING, "bias", ones(5, 3), "(5, 3)"),
    (NORMALIZING, "residual", ones(1, 5, 3), "(1, 5, 3)"),
    (NORMALIZING, "residual", ones(5, 2, 3), "(5, 2, 3)"),
    (NORMALIZING, "activation", "rleu", "rleu"),
    (NORMALIZING, "activation", 7, "7"),
    (NORMALIZING, "activation", activations.Relu, "Relu"),
    (NORMALIZING, "activation", lambda z: z.sum(0), "(5, 3)"),
    ([*NORMALIZING, jbn.update_running], "epsilon", -0.5, "-0.5"),
    ([*NORMALIZING, jbn.update_running], "epsilon", float("nan"), "nan"),
    ([*NORMALIZING, jbn.update_running], "epsilon", "small", "small"),
    (REDUCING, "mask", ones(2, 5, 3), "float32"),
    (REDUCING, "mask", ones(2, 5, dtype=bool), "(2, 5)"),
    (REDUCING, "mask", ones(4, 2, 5, 3, dtype=bool), "(4, 2, 5, 3)"),
    (REDUCING, "axis_index_groups", [[0], [1]], "axis_name"),
    ([jbn.batch_norm_infer], "mean", ones(5), "(5,)"),
    ([jbn.batch_norm_infer], "mean", None, "None"),
    ([jbn.batch_norm_infer], "var", ones(1), "(1,)"),
    ([jbn.batch_norm_backward], "dy", ones(1, 5, 3), "(1, 5, 3)"),
    ([jbn.batch_norm_backward, jbn.update_running], "moments", OTHER_MOMENTS, "(1,)"),
    ([jbn.batch_norm_backward, jbn.update_running], "moments", RUNNING, "RunningStats"),
    ([jbn.update_running], "running", jbn.RunningStats(PER_CHANNEL, ones(1)), "(1,)"),
    ([jbn.update_running], "variance", "sample", "sample"),
    ([jbn.update_running], "decay", 1.5, "1.5"),
    ([jbn.update_running], "decay", -0.1, "-0.1"),
    ([jbn.update_running], "decay", np.float32([0.25, 0.5]), "0.25"),
    ([jbn.merge_moments], "b", OTHER_MOMENTS, "(1,)"),
]


@pytest.mark.parametrize(
    ("functions", "argument", "value", "shown"),
    BAD_ARGUMENTS,
    ids=[f"{argument}-{shown}" for _, argument, _, shown in BAD_ARGUMENTS],
)
def test_bad_argument(functions, argument, value, shown):
    for function in functions:
        arguments = {**GOOD_ARGUMENTS[function], argument: value}
        with pytest.raises((ValueError, TypeError), match=rf"\b{argument}\b") as raised:
            jax.eval_shape(partial(function, **arguments))
        assert shown in str(raised.value), function.__name__


@pytest.mark.parametrize("function", GOOD_ARGUMENTS, ids=lambda function: function.__name__)
def test_the_good_arguments_are_accepted(function):
    assert jax.tree.leaves(jax.eval_shape(lambda: function(**GOOD_ARGUMENTS[function])))


def test_messages_say_what_was_expected():
    with pytest.raises(ValueError, match=r"\(3,\)"):
        jbn.batch_norm_train(X, ones(5))
    with pytest.raises(ValueError, match="leaky_relu"):
        jbn.batch_norm_train(X, activation="leaky")


def test_a_random_key_is_refused_by_name():
    with pytest.raises(TypeError, match=r"x must be float16.*got key"):
        jbn.moments(jax.random.key(0))


def test_epsilon_must_be_static():
    with pytest.raises(TypeError, match="epsilon"):
        jax.jit(lambda epsilon: jbn.batch_norm_train(X, epsilon=epsilon))(1e-5)


@pytest.mark.parametrize("groups", [[[0, 1], [1, 2]], [[0, 1]], [[0, 1], [2, 4]]], ids=str)
def test_groups_must_partition_the_axis(groups):
    mapped = jax.vmap(
        lambda x: jbn.moments(x, axis_name="i", axis_index_groups=groups), axis_name="i"
    )
    with pytest.raises(ValueError, match="axis_index_groups"):
        jax.eval_shape(mapped, ones(4, 5, 3))


def test_activation_backward_does_not_broadcast():
    with pytest.raises(ValueError, match=r"\bdy\b"):
        activations.Relu().backward(ones(3), ones(2, 3))


def test_options_are_keyword_only():
    with pytest.raises(TypeError, match="positional"):
        jbn.batch_norm_train(X, None, None, 1)
