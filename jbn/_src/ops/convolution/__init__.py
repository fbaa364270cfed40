"""Convolution: argument checks, gradient rules and the stand-in for lax's function."""
