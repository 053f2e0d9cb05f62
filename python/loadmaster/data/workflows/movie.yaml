# A two-hour film, with an image for each scene.
base: lecture
parameters: {duration_s: 7200}
