"""Plans machine-learning work onto hardware."""
