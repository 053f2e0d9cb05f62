"""A model as a list of layers, and its readers."""

from loadmaster.models.model import Model, ModelLike, guess_in_words

__all__ = ["Model", "ModelLike", "guess_in_words"]
