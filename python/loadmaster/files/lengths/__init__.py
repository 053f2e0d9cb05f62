"""The length of each sample, from a file of lengths, a histogram or a tokenized dataset."""

from loadmaster.files.lengths.sources import load_lengths

__all__ = ["load_lengths"]
