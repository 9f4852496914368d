"""A training step on a layout: one rank's micro-batch op by op, and then the whole step task by task."""
