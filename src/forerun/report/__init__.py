"""Results as text, JSON and traces."""
