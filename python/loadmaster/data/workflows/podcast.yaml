# A ten-minute video podcast. The other built-in workflows are changes to this one.
# The figures are StreamWise's (arXiv:2603.05800). Copyright (c) Microsoft Corporation. MIT License: see NOTICE.
profiles: profiles.csv

parameters:
  duration_s: 600
  input_tokens: 20480
  flux_steps: 25
  hf_steps: 10
  ft_steps: 10
  # The output's pixels over those that the video stages were measured at.
  output_pixels: 4
  # A subscene is at most 81 lip-synced frames.
  subscenes: ceil(duration_s * 23 / 81)
  scenes: ceil(subscenes / 4)
  hf_frames: ceil(duration_s * 30)
  ft_frames: ceil(duration_s * 23)
  hf_subscene_frames: ceil(hf_frames / subscenes)
  ft_subscene_frames: ceil(ft_frames / subscenes)

playback_s: duration_s
frames: ft_frames
first_chunk_frames: min(ft_subscene_frames, ft_frames - 1)

# Dollars. The idle power of the H100 and the H200 is a placeholder.
gpus:
  A100: {price_per_hour: {spot: 1.07, reserved: 3.4}, server_size: 8, idle_w: 65}
  H100: {price_per_hour: {spot: 4.03, reserved: 5.39}, server_size: 8, idle_w: 80}
  H200: {price_per_hour: {spot: 4.22, reserved: 5.64}, server_size: 8, idle_w: 80}
  GB200: {price_per_hour: {spot: 10.76, reserved: 14.42}, server_size: 4, idle_w: 170}

# weight_s and naive are stated so that work and GPUs are shared out as StreamWise shares them.
stages:
  - name: gemma  # Measured for one scene, from 20,480 tokens of input.
    about: writes the script
    units: scenes
    split: false
    unit_s: latency_s * (input_tokens / 20480)
    weight_s: first_s
    naive: {weight: 8, grow: devices, one_server: 1, replica_cap: scenes}

  - name: flux  # Measured for one step.
    about: draws the image
    units: 1
    unit_s: latency_s * flux_steps
    weight_s: latency_s
    naive: {weight: 16, grow: devices, one_server: 1, replica_cap: scenes}

  - name: hf  # Measured for one step on 324 frames. It hands on its first 36 frames early.
    about: makes the video
    units: subscenes
    unit_s: latency_s * hf_steps * hf_subscene_frames / 324
    first_s: unit_s * min(1, 36 / hf_subscene_frames)
    weight_s: latency_s + fused_latency_s / hf_steps
    naive: {weight: 40, grow: replicas, one_server: 1, replica_cap: scenes}

  - name: hf_vae  # Measured on 324 frames.
    about: decodes the video
    units: hf_frames
    unit_s: latency_s / 324
    first_s: unit_s * hf_subscene_frames
    weight_s: latency_s
    naive: {weight: 1, grow: replicas, one_server: 1, replica_cap: null}

  - name: ft  # Measured for one step on 77 frames.
    about: syncs the lips
    units: subscenes
    unit_s: latency_s * ft_steps * ft_subscene_frames / 77
    weight_s: latency_s + fused_latency_s / ft_steps
    naive: {weight: 40, grow: replicas, start: 4, replica_cap: subscenes}

  - name: ft_vae  # Measured on 77 frames.
    about: decodes the synced video
    units: ft_frames
    unit_s: latency_s / 77
    first_s: unit_s * ft_subscene_frames
    weight_s: latency_s
    naive: {weight: 1, grow: replicas, one_server: 1, replica_cap: null}

  - name: upscaler  # Measured for one frame.
    about: upscales the frames
    units: ft_frames
    first_s: unit_s * ft_subscene_frames
    weight_s: latency_s
    naive: {weight: 0, grow: replicas, one_server: 1, replica_cap: null}

  - name: others  # Measured for one scene.
    about: does speech and detection
    units: 1
    unit_s: latency_s * scenes
    first_s: latency_s
    weight_s: latency_s
    naive: {weight: 0, grow: replicas, one_server: 1, replica_cap: null}

variants:
  upscaler:
    searchable: true
    choices:
      on:
      off:
        drop: [upscaler]
        multiply: {hf: output_pixels, hf_vae: output_pixels, ft: output_pixels, ft_vae: output_pixels}
  hf_vae:
    searchable: true
    choices:
      separate:
      fused: {fuse: {hf_vae: hf}}
  ft_vae:
    searchable: true
    choices:
      fused: {fuse: {ft_vae: ft}}
      separate:
  quality:
    choices:
      high:
      medium: {multiply: {flux: 1/4, hf: 1/4, hf_vae: 1/4, ft: 1/4, ft_vae: 1/4, upscaler: 1/4}}
      low: {multiply: {flux: 1/16, hf: 1/16, hf_vae: 1/16, ft: 1/16, ft_vae: 1/16, upscaler: 1/16}}
