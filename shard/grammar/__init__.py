"""From the regular expressions and JSON schemas that clients write to grammars that llguidance enforces."""
