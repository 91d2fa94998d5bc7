"""Moments, factorizations, error estimates and refinement."""
