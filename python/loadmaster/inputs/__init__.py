"""Descriptions of models and hardware, each with its readers."""
