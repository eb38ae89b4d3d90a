"""A model as plain records, and the one forward pass over them. Nothing here needs torch."""
