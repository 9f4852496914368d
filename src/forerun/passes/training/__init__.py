"""Passes over a traced forward and backward pass, which make it the training step that an engine runs."""
