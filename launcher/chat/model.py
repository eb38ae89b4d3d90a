"""A chat model's ways, and one turn of a conversation with it."""

from launcher.chat.answers import Answer
from launcher.chat.conversation import Conversation
from launcher.chat.demands import demands_of
from launcher.chat.formats import FORMATS, channels_in
from launcher.chat.frames import Frames
from launcher.chat.prompts import Prompt, write_prompt
from launcher.chat.reader import Reader
from launcher.chat.templates import ChatTemplates
from launcher.chat.thinking import Phase, Thinking, marks_in
from shard.text import Vocabulary


class ChatModel:
    def __init__(
        self,
        templates: ChatTemplates,
        vocabulary: Vocabulary,
        call_format: str | None = None,
        reasoning: bool | None = None,
    ) -> None:
        """The last two are settings, which None leaves to the template and the tokenizer."""
        self.vocabulary = vocabulary
        self._templates = templates
        self._chosen = FORMATS[call_format] if call_format else None
        added = vocabulary.tokenizer.get_added_tokens_decoder()
        self._added = frozenset(token.content for token in added.values())
        self._special = [token.content for id_, token in added.items() if id_ in vocabulary.special_ids]
        marks = channels_in(templates.source, self._chosen) or marks_in(templates.source, self._added)
        self.thinking = Thinking.of(marks, reasoning, self.holds_special)

    def holds_special(self, text: str) -> bool:
        return any(token in text for token in self._special)

    def prompt(self, conversation: Conversation) -> Prompt:
        """Raises ChatError."""
        return write_prompt(self._templates, conversation, self._chosen, self._added.__contains__)


class Turn:
    """What to ask the shard for, and how to read its tokens. Making one raises ChatError."""

    def __init__(self, model: ChatModel, conversation: Conversation) -> None:
        self.prompt, self._calls = model.prompt(conversation)
        self._vocabulary, self._conversation = model.vocabulary, conversation
        self._thinking = thinking = model.thinking.after(self.prompt, conversation.continued)
        self._demands = self._calls.by_spelling(demands_of(conversation.offer) if conversation.offer else {})
        self.frames = tuple(Frames(conversation, thinking, self._calls, self._demands).all())
        is_thinking = thinking.phase is Phase.THINKING and (
            thinking.is_separated or not conversation.is_binding
        )
        self.grammar_after = thinking.marks.closing if self.frames and is_thinking else ""
        self._is_plain = not (conversation.offer or thinking.is_separated or thinking.marks.before_words)
        self._special_stops = [stop for stop in conversation.stops if model.holds_special(stop)]
        # Others end only content. In a call they could only break it, and thinking is not the reply.
        self.shard_stops = conversation.stops if self._is_plain else self._special_stops

    def answer(self) -> Answer:
        """A new one, for each choice."""
        reader = Reader(self._conversation, self._thinking, self._calls, self._demands)
        return Answer(self._conversation, self._vocabulary, reader, self._special_stops, self._is_plain)
