"""The path by which the start-up checks import the chat template."""

from launcher.front.core.chat_templates import ChatTemplate

__all__ = ["ChatTemplate"]
