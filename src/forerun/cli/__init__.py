"""The command line: flags in, one library call, rendering out. A module per command."""
