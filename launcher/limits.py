"""What one client may cost the front, and a reader of its JSON that keeps to that.

docs/http.md has these limits in a table, with those that flags set.
"""

import re

from pydantic_core import from_json

MAX_CONNECTIONS = 2048
MAX_HEAD_BYTES = 65_536  # the request line and the headers
MAX_HEADERS = 200

HEAD_SECONDS = 10.0  # from a request's first byte to the end of its headers
BODY_SECONDS = 30.0  # from there to the end of its body,
BODY_BYTES_PER_SECOND = 20_000  # and another second for each of these that has arrived
UNREAD_SECONDS = 30.0  # for a client to take any more of its reply
# Longer than a load balancer keeps an idle connection, so that it never sends on one that we are closing.
IDLE_SECONDS = 620.0

MAX_LINE_CHARACTERS = 16_000_000  # of a batch job's input
MAX_JSON_VALUES = 200_000
MAX_MESSAGES = 10_000
MAX_PAST_CALLS = 10_000
MAX_TOOLS = 1024
MAX_CHOICES = 128  # `n`
MAX_LOGIT_BIASES = 1024
MAX_STOP_TOKEN_IDS = 64
MAX_NAME_CHARACTERS = 1024  # of a model or a tool, which replies repeat
MAX_ADAPTER_NAME_CHARACTERS = 256
MAX_PATH_CHARACTERS = 1024  # of an adapter
MAX_ADAPTER_CHANGES = 256  # that wait for their turn
MAX_TEMPLATE_STEPS = 2_000_000
MAX_ERROR_CHARACTERS = 2000

# These two grow with --max-input-tokens, so that prompts which fit the model are never refused.
LEAST_TOKENIZE_BYTES = 250_000
TOKENIZE_BYTES_PER_TOKEN = 8
LEAST_MEMORY_BUDGET = 32_000_000
MEMORY_BUDGET_PER_TOKEN = 32

LEAST_OUTPUT_BYTES = 200_000_000  # of one request
LEAST_OUTPUT_BUDGET = 64_000_000  # of the others, beside it
BYTES_PER_TOKEN = 80
BYTES_PER_LOGPROB = 200
BYTES_PER_PROMPT_LOGPROB = 350  # these are kept as records, not in columns
BYTES_TO_LIST_A_LOGPROB = 700  # more, while its choice is turned into JSON
_STRING = re.compile(rb'"[^"]*"')


class TooManyValuesError(ValueError):
    pass


def count_values(text: bytes) -> int:
    """Without building them. An empty array or object counts twice."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = _STRING.sub(b"", unescaped, count=2 * MAX_JSON_VALUES)
    return 1 + sum(map(structure.count, (b",", b"[", b"{")))


def read_json(text: bytes) -> tuple[object, int]:
    """The value, and how many it holds. Raises ValueError, also for nesting deeper than 200.

    The parser holds the interpreter throughout, and 2 MB of empty arrays would take 100 MB.
    """
    if (values := count_values(text)) > MAX_JSON_VALUES:
        raise TooManyValuesError(f"the JSON must have at most {MAX_JSON_VALUES} values")
    # json.loads would let in half a character, which no tokenizer takes.
    return from_json(text, allow_inf_nan=False, cache_strings=False), values
