"""The largest request that the shard takes. The built-in front refuses at the same sizes, before queueing."""

MAX_PROMPT_CHARACTERS = 2_000_000
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_TOP_N_TOKENS = 1024
MAX_PREFILL_TOP_TOKENS = 20
MAX_GRAMMAR_CHARACTERS = 500_000
MAX_WHITE_SPACE = 64  # characters in a row, where a grammar allows any. A model might otherwise pad for ever

# Only the shard checks these, as it reads a grammar.
MAX_FRAME_CHARACTERS = 4_000_000
MAX_GRAMMAR_DEPTH = 128  # levels of JSON, and links in a chain of $ref, allOf, anyOf and oneOf
MAX_FIXED_LENGTH = 50_000  # characters or items that a pattern, a constant or a lower bound demands
MAX_PROPERTIES = 5_000  # of one object
MAX_OPTIONAL_PROPERTIES = 1_000  # of one object; each one slows the choice of every key
MAX_ENUM_VALUES = 20_000
MAX_REFERENCE_CHARACTERS = 2_000  # of a $ref or an $id
MAX_SCHEMA_COMBINATIONS = 100_000  # formed while $ref, allOf, anyOf and oneOf are expanded
MAX_STEP_DIGITS = 4  # of a `multipleOf` with bounds, without its leading zeros
