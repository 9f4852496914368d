"""Public GPU measurements, and fitting the GPU model to them."""
