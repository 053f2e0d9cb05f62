"""Finds out what this machine has. Imported only by `Machine.detect`."""
