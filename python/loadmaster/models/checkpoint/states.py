"""The fixed state that a layer keeps in place of keys and values, in 32-bit numbers as llama.cpp holds it."""

ELEMENT_BYTES = 4


def convolution_bytes(kernel: int, channels: int) -> int:
    """The earlier inputs that a short convolution still needs."""
    return ELEMENT_BYTES * max(kernel - 1, 0) * channels


def state_space_bytes(kernel: int, inner: int, state: int, groups: int) -> int:
    """Mamba, where `groups` is 0, and Mamba-2. A gated delta rule has the same shapes, with keys for its state."""
    return convolution_bytes(kernel, inner + 2 * groups * state) + ELEMENT_BYTES * inner * state


def linear_attention_bytes(heads: int, head_dim: int, kernel: int = 0) -> int:
    """A square matrix for each head, and any convolutions of its queries, keys and values."""
    return state_space_bytes(kernel, heads * head_dim, head_dim, heads)


def rwkv_bytes(hidden: int, head_dim: int, shifts: int) -> int:
    """A square matrix for each head, and the last token's inputs."""
    return ELEMENT_BYTES * hidden * (head_dim + shifts)
