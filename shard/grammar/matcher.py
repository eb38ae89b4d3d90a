"""How llguidance is started."""

import functools

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# llguidance's own limits would end an output half way, so they are set above what ours let through.
# Verbose errors quote the text generated so far.
_LIMITS = LLParserLimits(
    max_items_in_row=100_000, step_max_items=2_000_000, step_lexer_fuel=2_000_000, verbose_errors=False
)


@functools.cache
def _bytes_as_tokens() -> LLTokenizer:
    return LLTokenizer("byte")


def start(grammar: str, tokenizer: LLTokenizer | None = None) -> LLMatcher:
    """A matcher at the start of a grammar, which may be in error. By default each byte is a token."""
    # At any other level of logging, llguidance writes grammars and outputs to stderr.
    matcher = LLMatcher(tokenizer or _bytes_as_tokens(), grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # some faults show only here, and copies inherit the work
    return matcher
