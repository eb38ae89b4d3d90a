"""The formats of a string that are enforced, each by the RFC that JSON Schema names for it."""

import functools

from shard.grammar.regex.characters import ASCII
from shard.grammar.regex.expressions import Expression
from shard.grammar.regex.syntax import parse

_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = (
    "(([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)-"
    "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    f"|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_CLOCK})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_DURATION = rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)"

_HEX = "[0-9A-Fa-f]"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(count: int) -> str:
    """That end an IPv6 address. The last two may be written as an IPv4 address."""
    return f"({_GROUP}:){{{count - 2}}}({_GROUP}:{_GROUP}|{_IPV4})" if count > 1 else _GROUP * count


_IPV6 = "|".join(
    [_groups(8), f"::{_groups(7)}"]
    + [f"(({_GROUP}:){{0,{6 - after}}}{_GROUP})?::{_groups(after)}" for after in range(7)]
)
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_DOMAIN = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"


def _uri_text(further: str) -> str:
    return rf"([\w.~!$&'()*+,;={further}-]|%{_HEX}{{2}})"


_AUTHORITY = rf"({_uri_text(':')}*@)?({_uri_text('')}*|\[({_IPV6})\])(:\d*)?"
_PATH = f"//{_AUTHORITY}(/{_uri_text(':@/')}*)?|/?({_uri_text(':@')}{_uri_text(':@/')}*)?"

FORMATS: dict[str, tuple[str, ...]] = {
    "date": (_DATE,),
    "time": (_TIME,),
    "date-time": (f"{_DATE}[tT]{_TIME}",),
    "duration": (_DURATION,),
    "email": (rf"{_ATOM}(\.{_ATOM})*@({_DOMAIN}|\[{_IPV4}\])",),
    # Two hyphens may announce Punycode, which has rules of its own.
    "hostname": (_DOMAIN, "(-?[^-])*", ".{1,253}"),
    "ipv4": (_IPV4,),
    "ipv6": (_IPV6,),
    "uri": (rf"[A-Za-z][A-Za-z0-9+.-]*:({_PATH})(\?{_uri_text(':@/?')}*)?(#{_uri_text(':@/?')}*)?",),
    "uuid": (f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",),
}


@functools.cache
def format_patterns(name: str) -> tuple[Expression, ...]:
    return tuple(parse(pattern, ASCII) for pattern in FORMATS[name])
