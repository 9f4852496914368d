"""The search of `recommend` for a training step."""
