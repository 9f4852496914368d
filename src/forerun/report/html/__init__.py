"""Pages that work offline: the shell that all share, and the report."""
