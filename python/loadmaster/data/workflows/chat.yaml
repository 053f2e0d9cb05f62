# Five seconds of video in a chat.
base: podcast
parameters: {duration_s: 5}
