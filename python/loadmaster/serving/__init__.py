"""The serving planner: which GPUs of a mixed fleet each stage of a workflow gets."""
