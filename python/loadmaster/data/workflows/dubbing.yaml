# Dubbing: the podcast with no image stage.
base: podcast
drop: [flux]
stages:
  - {name: others, split: true}
