"""A commented workflow and its profiles, for a user to fill in."""

import json

from loadmaster.serving.workflow.fields import parse_name

_WORKFLOW = """\
# A workflow for `loadmaster serve`. Every figure here and in the profiles is an example: put in your own.

# Seconds for one unit of each stage's work, measured on each GPU and number of devices that it may use.
profiles: {profiles}

# Change any of these when planning, as in `--set duration_s=120`. Other numbers may be formulas of them.
parameters:
  duration_s: 60
  fps: 24

# The output plays while it is being made. For a batch pipeline, leave out these two lines.
playback_s: duration_s
frames: ceil(duration_s * fps)

# Uncomment if each stage starts on the first output of the one before, instead of waiting for all of it.
# overlap: true

# The price of one GPU, and the watts that it draws while it waits. Add server_size if yours is unusual.
gpus:
  A100: {{price_per_hour: 1.5, idle_w: 60}}
  H100: {{price_per_hour: 3.0, idle_w: 80}}

# In order. A stage's units are shared among its replicas.
stages:
  - name: script
    units: 1
  # A stage that uses none of your GPUs has a fixed time, and a price for each request.
  # - name: speech
  #   time_s: 2
  #   price: 0.01
  - name: video
    units: ceil(duration_s / 5)  # Clips of five seconds.
  - name: upscale
    units: ceil(duration_s * fps)  # Frames.

# Other ways to run it, chosen as in `--set upscaler=off`. The first choice is the default.
variants:
  upscaler:
    searchable: true  # The output is the same either way, so the planner may choose.
    choices:
      on:
      off: {{drop: [upscale], multiply: {{video: 4}}}}
"""

_PROFILES = """\
# Example figures: put in your own. A stage runs only on the GPUs and numbers of devices that have a row.
# latency_s is for one unit of work. power_w is for the whole replica and may be left empty.
stage,gpu,devices,latency_s,power_w
script,A100,1,6.0,300
script,A100,2,3.5,580
script,H100,1,2.5,450
video,A100,1,40,380
video,A100,2,22,740
video,A100,4,13,1400
video,H100,1,18,650
video,H100,2,10,1260
video,H100,4,6,2400
upscale,A100,1,0.2,250
upscale,H100,1,0.1,400
"""


def starter_files(stem: str) -> dict[str, str]:
    """The name and the text of `<stem>.yaml` and of `<stem>.csv`, which go in one folder."""
    profiles = f"{parse_name(stem, 'the name of the workflow')}.csv"
    is_plain = profiles.replace(".", "_").replace("-", "_").isidentifier()
    quoted = profiles if is_plain else json.dumps(profiles, ensure_ascii=False)
    return {f"{stem.strip()}.yaml": _WORKFLOW.format(profiles=quoted), profiles: _PROFILES}
