"""Devices, the links between them, and which node goes where."""
