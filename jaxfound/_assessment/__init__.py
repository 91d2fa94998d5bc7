"""Nested cross-validation, resampling, simulation, inference and diagnostics."""
