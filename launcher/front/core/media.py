"""What a model reads in place of the media in a tool's result.

To refuse them would end the chat, as the client sends that result again with every turn.
"""

IMAGE_NOTE, SOUND_NOTE, FILE_NOTE = (
    f"[{what} is left out here, because you can read only text.]"
    for what in ("An image", "A sound", "A file")
)
