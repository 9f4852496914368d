"""Graphs, tensors and work, in terms that no file format owns."""
