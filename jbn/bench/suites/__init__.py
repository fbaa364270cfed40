"""The suites, one to a file."""

from jbn.bench.suites import activations, convolution, inference, training

SUITES = {
    "training": training.SUITE,
    "inference": inference.SUITE,
    "activations": activations.SUITE,
    "convolution": convolution.SUITE,
}
