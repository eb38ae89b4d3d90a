"""What the bodies of Text Embeddings Inference (TEI), the hub's clients and OpenAI share here."""

from typing import Any, Literal

from pydantic import Field

from launcher.front.core.bodies import Body
from launcher.front.vectors.texts import Reading


class TextsBody(Body):
    truncate: bool = Field(default=False, description="Cut a text that is too long, and do not refuse it.")
    truncation_direction: Literal["Right", "right", "Left", "left"] = Field(
        default="Right", description="The side that is cut."
    )
    prompt_name: str | None = Field(default=None, description="One of the prompts that /info lists.")
    prompt: str | None = Field(default=None, description="In place of the model's default prompt.")

    ignored = frozenset({"options"})  # the hub's clients ask in it for a model that is loaded, or no cache

    @classmethod
    def respelt(cls, document: dict[str, Any]) -> dict[str, Any]:
        """TEI has its options beside the inputs, and the hub's clients have them under `parameters`."""
        if not isinstance(parameters := document.pop("parameters", {}), dict):
            raise ValueError("`parameters` should be an object")
        for key, value in parameters.items():
            key = "truncate" if key == "truncation" else key
            if value is not None and document.setdefault(key, value) != value:
                raise ValueError(f"`{key:.100}` is given twice, with different values")
        return document

    def reading(self, key: str, longest: int) -> Reading:
        keeps_end = self.truncation_direction.lower() == "left"
        return Reading(key, longest if self.truncate else None, keeps_end, self.prompt_name, self.prompt)
