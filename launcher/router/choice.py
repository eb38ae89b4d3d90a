"""Whether TGI's router answers HTTP, and which."""

import os

from loguru import logger

from launcher.router.binary import RouterBinary, find_router
from launcher.router.command import check_router_can_honour
from launcher.settings.resolve import Settings
from launcher.settings.setting import Group

DEFAULT_ROUTER = "builtin"


def choose_router(choice: str, settings: Settings) -> RouterBinary | None:
    if choice not in ("builtin", "none"):
        router = find_router(choice, os.environ)
        check_router_can_honour(router, settings)
        logger.info(f"HTTP will be served by {router.version}, at {router.path}")
        return router
    if choice == "none":
        unused = [name for name in settings.named_in(Group.HTTP, Group.ROUTER) if name != "router"]
        reason = f"With {settings.spell('router')} there is no HTTP side."
    else:
        unused = settings.named_in(Group.ROUTER)
        reason = "Only TGI's router has that setting, and the built-in front is in use."
        logger.info("HTTP will be served by the built-in front")
    if unused:
        logger.warning(f"Ignoring {', '.join(map(settings.spell, unused))}. {reason}")
    return None
