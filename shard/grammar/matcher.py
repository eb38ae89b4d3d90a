"""How llguidance is started."""

import functools
import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# llguidance's own limits would end an output half way, so they are set above what ours let through.
STEP_FUEL = 2_000_000
STEP_ITEMS = 2_000_000
# Unlike ours, a client's own rules can be so ambiguous that one mask takes a minute, and nothing can stop it.
CLIENTS_STEP_ITEMS = 50_000
_START_FUEL = 1_000_000
_OVER_A_LIMIT = re.compile(
    r"(?:at [0-9()]+: |line [0-9]+: |parser error: )?"
    r"(?:panic"  # it has run out of numbers for its symbols
    r"|lexer error: too many|lexer precomputation failed|fuel exhausted|Too many items|Current row has"
    r"|(?:initial lexer configuration \(grammar\)|grammar size \(number of symbols\)) too big)"
)


@functools.cache
def _bytes_as_tokens() -> LLTokenizer:
    return LLTokenizer("byte")


def start(
    grammar: str, tokenizer: LLTokenizer | None = None, fuel: int = STEP_FUEL, items: int = STEP_ITEMS
) -> LLMatcher:
    """A matcher at the start of a grammar, which may be in error. By default each byte is a token."""
    # Verbose errors quote the output so far, and any other level of logging writes it to stderr.
    limits = LLParserLimits(
        max_items_in_row=100_000,
        step_max_items=items,
        initial_lexer_fuel=_START_FUEL * (4 if tokenizer else 1),  # a model's tokens take more than bytes do
        step_lexer_fuel=fuel,
        verbose_errors=False,
    )
    matcher = LLMatcher(tokenizer or _bytes_as_tokens(), grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # some faults show only here, and copies inherit the work
    return matcher


def take(matcher: LLMatcher, tokens: list[int]) -> int:
    """Advances by as many of the tokens as the grammar allows. The matcher may then be in error."""
    if (taken := matcher.try_consume_tokens(tokens)) < len(tokens):
        matcher.compute_bitmask()  # a lexer that has given up refuses every token, and says so only here
    return taken


def gives_up(error: str) -> bool:
    """Whether a matcher has run into one of llguidance's own limits."""
    return bool(_OVER_A_LIMIT.match(error))


def says_empty(error: str) -> bool:
    """Whether a matcher found that nothing matches. Any other error of it is raised."""
    if error and not error.startswith(("Unsatisfiable schema", "NoExtension")):
        raise ValueError(error)
    return bool(error)
