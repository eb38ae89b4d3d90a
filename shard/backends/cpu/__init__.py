"""The CPU back end: a batched decoder for the dense families, and transformers for the rest."""
