"""Moments that callers hold, from arrays or from batches."""
