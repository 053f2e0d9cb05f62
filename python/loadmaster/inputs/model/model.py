"""The description of a model that every planner takes."""

import msgspec

from loadmaster import _core
from loadmaster.records.record import Record
from loadmaster.records.shapes import Layer, VisionTower


class Model(Record, frozen=True):
    """A decoder-only language model, with its vision tower if it has one."""

    name: str
    family: str
    hidden: int
    vocab: int
    tied: bool
    layer_kinds: tuple[Layer, ...]
    layer_order: tuple[int, ...]
    learned_positions: int = 0
    dropout: bool = False
    other_parameters: int = 0
    mtp_layers: int = 0
    vision: VisionTower | None = None

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The layers in order."""
        return tuple(self.layer_kinds[kind] for kind in self.layer_order)

    @property
    def parameters(self) -> int:
        """Every parameter, tied ones once."""
        return _core.count_parameters(msgspec.json.encode(self))[0]

    @property
    def active_parameters(self) -> int:
        """The parameters less the routed experts that a token does not visit."""
        return _core.count_parameters(msgspec.json.encode(self))[1]

    @property
    def vision_parameters(self) -> int:
        """The part of the parameters that belongs to the vision tower."""
        return _core.count_parameters(msgspec.json.encode(self))[2]
