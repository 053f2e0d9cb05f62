"""Errors, units and plain records. Imports nothing else of loadmaster."""
