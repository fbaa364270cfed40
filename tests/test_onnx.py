"""ONNX's own single-operator cases, with the results that it expects."""

import warnings

import numpy as np
import pytest

import jbn
from jbn import activations
from jbn.testing import assert_close

pytestmark = pytest.mark.slow  # Generating the cases takes seconds.

PADDINGS = {b"SAME_UPPER": "SAME", b"SAME_LOWER": "SAME_LOWER", b"VALID": "VALID"}


def geometry(x, auto_pad=None, pads=None, strides=1, dilations=1, group=1, kernel_shape=None):
    padding = 0 if pads is None else np.reshape(pads, (2, -1)).T
    return {
        "stride": strides,
        "padding": PADDINGS.get(auto_pad, padding),
        "dilation": dilations,
        "groups": group,
        "layout": "NC" + "DHW"[2 - x.ndim :],
        "precision": "highest",
    }


def conv(ops, x, *parameters, **attributes):
    return [ops.conv(x, *parameters, **geometry(x, **attributes))]


def conv_transpose(ops, x, *parameters, output_padding=0, output_shape=None, **attributes):
    options = geometry(x, **attributes)
    if output_shape:
        output_padding = output_shape - np.array(
            ops.conv_transpose(x, *parameters, **options).shape[2:]
        )
    return [ops.conv_transpose(x, *parameters, output_padding=output_padding, **options)]


def batch_norm(ops, x, scale, bias, mean, var, epsilon=1e-5, momentum=0.9, training_mode=0):
    if not training_mode:
        return [ops.batch_norm_infer(x, mean, var, scale, bias, axis=1, epsilon=epsilon)]
    y, moments = ops.batch_norm_train(x, scale, bias, axis=1, epsilon=epsilon)
    return [y, *ops.update_running(jbn.RunningStats(mean, var), moments, decay=momentum)]


def elementwise(make):
    return lambda ops, x, **attributes: [make(**attributes)(x)]


OPERATORS = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "BatchNormalization": batch_norm,
    "Abs": elementwise(activations.Abs),
    "Elu": elementwise(activations.Elu),
    "Gelu": elementwise(lambda approximate=b"none": activations.Gelu(approximate == b"tanh")),
    "HardSwish": elementwise(activations.HardSwish),
    "LeakyRelu": elementwise(lambda alpha=0.01: activations.LeakyRelu(alpha)),
    "Relu": elementwise(activations.Relu),
    "Sigmoid": elementwise(activations.Sigmoid),
    "Softplus": elementwise(activations.Softplus),
    "Swish": elementwise(lambda alpha=1.0: {1.0: activations.Silu()}[alpha]),
    "Tanh": elementwise(activations.Tanh),
}


@pytest.fixture(scope="module")
def cases():
    """The name, attributes, inputs and outputs of each case, by operator."""
    onnx = pytest.importorskip("onnx")
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):  # Other operators' cases overflow on purpose.
        loaded = load_model_tests(kind="node")
    found = {operator: [] for operator in OPERATORS}
    for case in loaded:
        node, *others = case.model.graph.node
        if node.op_type in found and not others:
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            found[node.op_type] += [(case.name, attributes, *data) for data in case.data_sets]
    return found


@pytest.mark.parametrize("operator", OPERATORS)
def test_node_cases(xla_ops, cases, operator):
    assert cases[operator]
    for name, attributes, inputs, outputs in cases[operator]:
        assert_close(OPERATORS[operator](xla_ops, *inputs, **attributes), outputs, name=name)
