"""What layers are made of. `base` says what a block must tell; each other file is one block."""
