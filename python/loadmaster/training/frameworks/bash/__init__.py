"""Finds the words of the commands in a shell script, without running any of them."""
