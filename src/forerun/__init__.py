"""Predict how a machine-learning model will run on your devices, before you run it."""
