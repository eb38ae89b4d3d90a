"""Back ends: whatever turns tokens into logits. `base` holds the contract."""
