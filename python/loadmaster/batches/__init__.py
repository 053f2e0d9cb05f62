"""The batch planner: which samples go in which row, on which rank."""
