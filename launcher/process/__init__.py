"""Child processes, their output, signals and the supervisor."""
