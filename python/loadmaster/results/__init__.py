"""What every result shares: printing, saving and loading."""
