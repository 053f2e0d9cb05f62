# Slides. Their video is made at a low resolution and never upscaled.
base: podcast
parameters: {output_pixels: 1/4}
drop: [upscaler]
variants:
  upscaler:
    choices:
      off:
        multiply: {hf: output_pixels, hf_vae: output_pixels, ft: output_pixels, ft_vae: output_pixels}
