"""GPUs, clusters of them, and single machines."""
