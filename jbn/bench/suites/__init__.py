"""The suites, one to a file."""

from jbn.bench.suites import activations, inference, training

SUITES = {
    "training": training.SUITE,
    "inference": inference.SUITE,
    "activations": activations.SUITE,
}
