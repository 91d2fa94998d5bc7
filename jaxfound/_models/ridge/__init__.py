"""Least squares and ridge: fits, paths and cross-validation."""
