"""Work that needs torch before serving starts, which the launcher runs as a child process."""
