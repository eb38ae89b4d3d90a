"""Whether TGI's router answers HTTP, and which."""

import os

from loguru import logger

from launcher.router.binary import RouterBinary, find_router
from launcher.router.command import check_router_can_honour
from launcher.settings.resolve import Settings
from launcher.settings.setting import Group

DEFAULT_ROUTER = "builtin"
# What TGI's router does with a setting, and no flag of its own can stop.
_BEYOND_OUR_REACH = {
    "api_key": "Since it asks for no key on /info and /v1/models, TGI's router is told that the model is "
    "named tgi. It also shows the chat template on /chat_tokenize without the key, and takes the key in "
    "upper or lower case.",
    "otlp_endpoint": "TGI's router puts stop strings, grammars and the text of tool calls into its traces.",
    "lora_adapters": "TGI's router may answer a request for an unknown adapter with an empty 200.",
}


def choose_router(choice: str, settings: Settings) -> RouterBinary | None:
    if choice not in ("builtin", "none"):
        router = find_router(choice, os.environ)
        check_router_can_honour(router, settings)
        logger.info(f"HTTP will be served by {router.version}, at {router.path}")
        for name, consequence in _BEYOND_OUR_REACH.items():
            if settings.value(name):
                logger.warning(f"{consequence} The built-in front does not.")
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
