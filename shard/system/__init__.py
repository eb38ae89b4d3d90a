"""What every process of ours needs of its host: files, variables, the processor, sockets and a log."""
