"""The CPU back end: a batched decoder for Llama-shaped models, and transformers for the rest."""
