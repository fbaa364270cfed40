"""Convolution and batch normalization as one layer, and chains of such layers."""
