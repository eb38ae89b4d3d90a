"""The `signature` of a thinking block. It proves nothing here, but it carries thinking that is not shown."""

import base64

from launcher.front.core.errors import invalid

_PREFIX = "nshard01"


def signature(hidden: str) -> str:
    return _PREFIX + base64.b64encode(hidden.encode()).decode()


def hidden_in(signature: str) -> str:
    """Nothing, if another server made it."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise invalid("a thinking block's `signature` is damaged: send it back as it came") from None
