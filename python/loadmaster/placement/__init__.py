"""The placement planner: a checkpoint spread over one machine's VRAM, RAM and disk."""
