"""The training planner."""
