"""OpenAI's Responses API, with no state."""
