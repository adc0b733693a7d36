"""Lanewise: neural network inference on the CPU."""

from lanewise._library import Error

__all__ = ["Error"]
