"""Why a conversation cannot be answered. The messages may quote it."""


class ChatError(Exception):
    pass


class TemplateError(ChatError):
    pass


class ToolError(ChatError):
    pass


class AnswerError(ChatError):
    """The model did not give what was demanded of it."""
