"""Gradient descent and SGD for linear models."""
