"""What a client asks of a chat model, whichever API it speaks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from launcher.chat.errors import ToolError
from launcher.chat.messages import Message
from launcher.chat.templates import Json
from launcher.chat.tools import ToolOffer
from shard.types import GrammarType


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    continues: bool = False  # the last message is left open
    variables: Json = field(default_factory=dict)  # for the template
    effort: str | None = None  # how hard to think; "none" for not at all
    thinks: bool | None = None  # None leaves it to `effort`, or to the template

    offer: ToolOffer | None = None
    tool_prompt: str = ""  # the client's own instruction on how to call, for any template
    answer: GrammarType = GrammarType.NONE  # the kind of grammar that a reply in words must fit

    stops: Sequence[str] = ()
    stop_ids: Collection[int] = ()
    min_tokens: int = 0

    def __post_init__(self) -> None:
        if self.offer and self.answer.is_exact:
            raise ToolError("Grammar and tools are mutually exclusive")

    @property
    def needs_a_call(self) -> bool:
        return self.offer is not None and not self.offer.is_optional

    @property
    def is_binding(self) -> bool:
        """Whether a grammar holds the whole reply, which leaves no room for free words."""
        return self.needs_a_call or self.answer is not GrammarType.NONE

    @property
    def continued(self) -> str:
        return self.messages[-1].text if self.continues else ""
