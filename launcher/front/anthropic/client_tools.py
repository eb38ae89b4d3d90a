"""The tools that Anthropic defines and a client runs. Claude knows them by heart, but other models do not."""

from launcher.chat.templates import Json
from launcher.chat.tools import Tool


def _field(kind: str, description: str) -> Json:
    return {"type": kind, "description": description}


def _file_commands(*more: str, **fields: Json) -> Json:
    return {
        "type": "object",
        "properties": {
            "command": {"type": "string", "enum": ["view", "create", "str_replace", "insert", *more]},
            "path": _field("string", "The file or folder"),
            "view_range": {**_field("array", "view: the first and last line"), "items": {"type": "integer"}},
            "file_text": _field("string", "create: the whole text"),
            "old_str": _field("string", "str_replace: a text that occurs exactly once"),
            "new_str": _field("string", "str_replace: what takes its place"),
            "insert_line": _field("integer", "insert: the line after which to insert, or 0 for the start"),
            "insert_text": _field("string", "insert: the new lines"),
            **fields,
        },
        "required": ["command"] if "rename" in more else ["command", "path"],
    }


_BASH = Tool(
    "bash",
    "Runs a command in a bash shell, which keeps its state between calls.",
    {
        "type": "object",
        "properties": {
            "command": _field("string", "The command to run"),
            "restart": _field("boolean", "Start a new shell instead"),
        },
    },
)
_EDITOR = Tool("str_replace_based_edit_tool", "Views, creates and edits text files.", _file_commands())
_MEMORY = Tool(
    "memory",
    "Keeps notes between conversations, as files under /memories. View that folder before you start a task.",
    _file_commands(
        "delete",
        "rename",
        old_path=_field("string", "rename: the present path"),
        new_path=_field("string", "rename: the new path"),
    ),
)
_WAIT = Tool(
    "wait",
    "Waits for the result of a call that is still running. Use it when you have nothing else to do.",
    {"type": "object", "properties": {"timeout_seconds": _field("integer", "The longest to wait")}},
)

CLIENT_TOOLS = {
    "bash_20241022": _BASH,
    "bash_20250124": _BASH,
    "text_editor_20250728": _EDITOR,  # older editors take other arguments
    "memory_20250818": _MEMORY,
    "wait_20261101": _WAIT,
}
