"""Batch normalization: argument checks, gradient rules and statistics."""
