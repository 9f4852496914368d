"""Cost models: from an op and a device to nanoseconds."""
