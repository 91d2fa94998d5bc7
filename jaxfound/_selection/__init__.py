"""Cross-validation of any model: splits, scorers, selection rules and the driver."""
