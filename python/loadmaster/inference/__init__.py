"""The cheapest way to serve an LLM within limits on its latency."""
