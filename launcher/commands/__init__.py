"""One file for each subcommand, and what they all run inside."""
