"""Input validation, datasets, splits and result types."""
