format: loadmaster.workflow/1
name: film
profiles: profiles-1.csv
drop: [music]
parameters:
  duration_s: 40
  steps: 2
  clips: ceil(duration_s / 5)
playback_s: duration_s
frames: duration_s * 10
first_chunk_frames: 50
overlap: false
pricing: spot
gpus:
  A100: {price_per_hour: {spot: 1, reserved: 3}, idle_w: 60, server_size: 4}
  H100: {price_per_hour: 4}
stages:
  - {name: text, units: 4, split: false}
  - {name: speech, time_s: duration_s / 10, first_s: 1, price: 0.02}
  - name: video
    units: clips
    max_replicas: 6
    unit_s: latency_s * steps
    first_s: unit_s / 4
    weight_s: latency_s + fused_latency_s
  - name: decode
    units: duration_s * 10
    naive: {weight: 3, grow: replicas, start: 1, one_server: 1, replica_cap: null}
variants:
  decoder:
    searchable: true
    choices:
      separate:
      fused: {fuse: {decode: video}}
  sound:
    default: on
    choices:
      on:
      off: {drop: [speech]}
  quality:
    choices:
      full:
      draft: {set: {steps: 1}, multiply: {video: 1/2}}
