"""Fits the constants of the estimate to measured runs."""
