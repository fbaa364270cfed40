"""Convolution kernels: channels-last and two-dimensional."""
