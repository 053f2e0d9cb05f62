# A short from two hours of input. It has a script for each ten seconds, and no image or video stage.
base: podcast
parameters:
  duration_s: 7200
  input_tokens: 3600000
  scenes: ceil(duration_s / 10)
drop: [flux, hf, hf_vae, ft, ft_vae, upscaler]
stages:
  - {name: gemma, split: true}
variants:
  upscaler: {default: off}
