# A five-minute lecture, with an image for each scene.
base: podcast
parameters: {duration_s: 300}
stages:
  - {name: flux, units: scenes}
