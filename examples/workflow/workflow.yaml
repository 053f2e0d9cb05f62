profiles: profiles.csv
playback_s: 60
frames: 1440
gpus:
  A100: {price_per_hour: 1.5}
  H100: {price_per_hour: 3.0}
stages:
  - {name: script, units: 1}
  - {name: video, units: 12}
  - {name: upscale, units: 1440}
