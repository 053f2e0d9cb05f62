"""A model as a list of layers, and its readers."""

from loadmaster.inputs.model.model import Model, ModelLike

__all__ = ["Model", "ModelLike"]
