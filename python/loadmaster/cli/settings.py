"""The flags that say how a training step is run, each with its help."""

from loadmaster.records.recipe import CHOICES

SETTINGS = {
    **{name: ", ".join(choices) for name, choices in CHOICES.items()},
    "overlap": "yes or no: whether traffic runs beside computation",
    "expert_imbalance": "tokens on the busiest expert rank over the mean",
    "lora_rank": "train only LoRA adapters of this rank",
    "lora_targets": "their modules as PEFT names them (q_proj,v_proj), or all-linear; by default, no experts",
    "freeze": "any of embeddings, head and vision, with commas between",
    "freeze_layers": "freeze so many first layers",
    "host_link_bytes_per_s": "for --offload, the link between a GPU and its host, such as 16GB/s (default: its PCIe)",
    "image_patches": "patches that the vision tower encodes for each row (default 0)",
}
