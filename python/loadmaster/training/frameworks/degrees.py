"""A launch's layout as plain numbers, with what follows from them."""

from typing import NamedTuple

from loadmaster.training.frameworks.launch import Launch


class Degrees(NamedTuple):
    """The scalar fields of a layout that is filled in."""

    dp: int
    tp: int
    pp: int
    cp: int
    ep: int
    zero: int
    dp_shard: int
    micro_batch: int
    micro_batches: int
    """Forward passes of each data-parallel rank in a step."""
    steps: int | None
    """Steps that use up the budget of tokens, if there is one."""

    @property
    def replicas(self) -> int:
        """Copies of what is sharded."""
        return self.dp // self.dp_shard


def degrees(launch: Launch) -> Degrees:
    """The numbers of `launch.layout`."""
    layout = launch.layout
    dp, micro_batch = layout.dp or 1, layout.micro_batch or 1
    return Degrees(
        dp=dp,
        tp=layout.tp or 1,
        pp=layout.pp or 1,
        cp=layout.cp or 1,
        ep=layout.ep or 1,
        zero=layout.zero or 0,
        dp_shard=layout.dp_shard or 1,
        micro_batch=micro_batch,
        micro_batches=launch.global_batch // (dp * micro_batch),
        steps=-(-launch.tokens // (launch.global_batch * launch.seq_len)) if launch.tokens else None,
    )
