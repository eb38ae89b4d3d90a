"""The largest request that the shard takes. The built-in front refuses at the same sizes, before queueing."""

MAX_PROMPT_CHARACTERS = 2_000_000
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_TOP_N_TOKENS = 1024
MAX_GRAMMAR_CHARACTERS = 500_000
