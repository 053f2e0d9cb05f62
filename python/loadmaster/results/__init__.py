"""What every result shares: its view, as text and as a web page, and saving and loading."""
