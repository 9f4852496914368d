"""Optimizers, the driver that runs them, and the plans that they lead to."""
