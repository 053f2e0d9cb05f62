"""What the model leaves out, and the caveats on the figures that a plan rests on."""

from collections.abc import Iterable

from loadmaster.serving.job import Job
from loadmaster.serving.metrics import GroupMetrics

_PLAYBACK = {
    True: "Every unit is checked against playback. Once a stage has begun, it never waits for its input.",
    False: "Only the first and last frames are checked against playback, so it may stall in between.",
}


def assumptions(job: Job, groups: Iterable[GroupMetrics]) -> tuple[str, ...]:
    """A sentence for each."""
    lines = [
        "Stages overlap: total time is the slowest one and the first outputs of the others."
        if job.workflow.overlap
        else "Stages run one after another, and every server is billed until the last ends.",
        "The fastest replica takes a stage's first unit, and hands it on at once.",
        *([_PLAYBACK[job.checks_units]] if job.workflow.playback_s else []),
        "No model loading, transfer time, memory check, spot eviction or queueing.",
    ]
    if job.rules == "streamwise":
        lines.append("StreamWise's rules: replicas take fractions of a unit, and may straddle servers.")
    used = {(group.stage, group.gpu, group.devices) for group in groups}
    noted: dict[str, list[str]] = {}
    for stage in job.stages:
        for config in stage.configs:
            if config.note and (stage.name, config.gpu, config.devices) in used:
                noted.setdefault(config.note, []).append(f"{stage.name} on {config.devices}x{config.gpu}")
    return (*lines, *(f"Marked {note!r} in the profiles: {', '.join(rows)}." for note, rows in noted.items()))
