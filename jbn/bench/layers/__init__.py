"""Single layers: checked against float64, and timed by their kernels."""
