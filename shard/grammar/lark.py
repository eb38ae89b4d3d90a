"""A grammar in llguidance's Lark syntax, as it is put together."""

from shard.types import MAX_WHITE_SPACE

WHITE = rf"[ \t\r\n]{{0,{MAX_WHITE_SPACE}}}"
# A model's free text need not be valid UTF-8.
ANY_BYTES = "(/(?s:.*)/ | ~/(?s:.*)/)"

# Otherwise llguidance allows only the tokens that the tokenizer itself would make of a fixed text.
_OPTIONS = '%llguidance {"no_forcing": true}'


class Lark:
    """Equal bodies get one name, so that each is compiled once."""

    def __init__(self) -> None:
        self._lines = [_OPTIONS]
        self._names: dict[tuple[bool, str], str] = {}
        self._count = 0

    def new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def add(self, rules: str) -> None:
        self._lines.append(rules)

    def rule(self, body: str) -> str:
        return self._named(body, is_terminal=False)

    def terminal(self, body: str) -> str:
        return self._named(body, is_terminal=True)

    def text(self) -> str:
        return "\n".join(self._lines) + "\n"

    def _named(self, body: str, is_terminal: bool) -> str:
        if (key := (is_terminal, body)) not in self._names:
            self._names[key] = name = self.new_name().upper() if is_terminal else self.new_name()
            self.add(f"{name}: {body}")
        return self._names[key]


def grammar_of(body: str) -> str:
    """One that has no other rule."""
    return f"{_OPTIONS}\nstart: {body}\n"


def terminal_grammar(body: str) -> str:
    return grammar_of(f"ALL\nALL: {body}")
