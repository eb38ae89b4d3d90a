"""Which HTTP side the settings call for."""

from launcher.settings.resolve import Given, Settings
from shard.types import SetupError

BUILT_IN_ONLY = ("served_model_name", "reasoning", "generation_defaults")


def settle_front(settings: Settings) -> None:
    """A setting that TGI's router lacks makes `auto` take the built-in front, and refuses a named router."""
    for name in BUILT_IN_ONLY:
        if not settings.value(name):  # a switch that is off asks nothing of any router
            settings.given.pop(name, None)
    asked = [name for name in BUILT_IN_ONLY if name in settings.given]
    router = settings.value("router") or "auto"
    if asked and router == "auto":
        settings.given["router"] = Given("builtin", settings.given[asked[0]].origin)
    elif asked and router not in ("builtin", "none"):
        raise SetupError(
            f"Only the built-in front honours {' and '.join(map(settings.spell, asked))}, and "
            f"{settings.spell('router')} chooses TGI's router",
            "remove one of them, or use --router builtin",
        )
    settings.serves_http = router != "none"
