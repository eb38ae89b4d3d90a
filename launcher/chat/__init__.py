"""From a conversation to its prompt and grammar, and from tokens to words, thinking and calls. No HTTP."""
