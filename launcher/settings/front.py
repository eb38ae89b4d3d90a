"""Which HTTP side the settings call for."""

from loguru import logger

from launcher.settings.resolve import Settings
from launcher.settings.table import TABLE
from shard.types import SetupError

BUILT_IN_ONLY = [row.name for row in TABLE if row.is_built_in]


def settle_front(settings: Settings) -> None:
    """Refuses TGI's router together with a setting that only the built-in front honours."""
    router = settings.value("router") or "builtin"
    for name in BUILT_IN_ONLY if router != "builtin" else ():
        if not settings.value(name):  # a switch that is off asks nothing of TGI's router
            settings.given.pop(name, None)
    asked = [name for name in BUILT_IN_ONLY if name in settings.given]
    if asked and router not in ("builtin", "none"):
        raise SetupError(
            f"Only the built-in front honours {' and '.join(map(settings.spell, asked))}, and "
            f"{settings.spell('router')} chooses TGI's router",
            "remove one of them, or use --router builtin",
        )
    settings.serves_http = router != "none"
    if router == "none":
        refuse_unchecked_key(settings)
    if router != "builtin":
        leave_http_to_tgi(settings)


def refuse_unchecked_key(settings: Settings) -> None:
    if settings.value("api_key"):
        raise SetupError(
            f"Nothing would check {settings.spell('api_key')}, as this command starts no HTTP side",
            "give the key only to the router that you put before it, or use `neuron-shard serve` with its "
            "built-in front",
        )


def leave_http_to_tgi(settings: Settings) -> None:
    """Its protocol does not say who calls, so the shard cannot keep one caller's prefixes from another."""
    settings.tgi_router = True
    if settings.value("prefix_scope") == "caller":
        raise SetupError(
            f"{settings.spell('prefix_scope')} needs the built-in front, as TGI's router hides who calls",
            "use `neuron-shard serve --router builtin`, or remove it and turn reuse off with "
            "--no-prefix-caching",
        )
    is_chosen = settings.given.pop("prefix_scope", None)
    if not is_chosen and settings.value("prefix_caching") is not False:
        logger.info(
            "TGI's router hides who calls, so prefix reuse has one scope for all callers, and the speed of "
            "a reply can tell one what another has sent. --no-prefix-caching turns reuse off."
        )
