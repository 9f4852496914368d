"""The command line: flags in, one library call, rendering out. A module per command.

A flag means the same on every command that has it. If you repeat a single-value flag, forerun uses the last
value and warns you. With `--json`, standard output holds one JSON document, and warnings and progress go to
standard error. Set `FORERUN_HOME` to move the folder of calibrations and caches.

An output never replaces a file that the command reads, even through a link, and neither does `save` in
Python. A file is replaced whole or not at all, and keeps its permissions. A run that is killed with SIGKILL
can leave a hidden `.partial` file. The next write to that folder removes it, or waits a week if another
machine left it.
"""
