# Editing: the video stages alone.
base: podcast
drop: [gemma, flux, others]
