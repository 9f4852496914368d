"""Real runtimes, a folder each: the graph that it runs, timing it, and probes to calibrate against."""
