"""Weighted means, centred products and QR factors of sets of rows."""
