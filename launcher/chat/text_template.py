"""The chat template of a model that embeds or ranks, for those that read their texts through one."""

from collections.abc import Sequence

from launcher.chat.errors import TemplateError
from launcher.chat.templates import ChatTemplate, ChatTemplates
from shard.checkpoint.pooled import Pooled
from shard.families.settings import Config
from shard.model.readout import Verdict
from shard.types import SetupError

_ROLES = {1: ("user",), 2: ("query", "document")}  # as sentence-transformers and vLLM have them
_PROBES = ("3f9a1c", "b27e40")
# What Qwen3's rerankers were trained on. At first they came with only the template of a chat.
_QWEN3_RERANKER = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: "
    "{{ messages[0].content if messages[2:] else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)


class TextTemplate:
    def __init__(self, template: ChatTemplate, variables: Config) -> None:
        self._template, self._variables = template, {"add_generation_prompt": False, **variables}

    @classmethod
    def of(cls, pooled: Pooled, family: str, templates: ChatTemplates, where: str) -> "TextTemplate | None":
        """None for a model that takes its texts as they are."""
        is_plain_language_model = pooled.readout.steps == (Verdict(),)
        if pooled.files.template_variables is None and not is_plain_language_model:
            return None
        count = 2 if len(pooled.labels) == 1 else 1
        try:
            own = cls(templates.choose(with_tools=False), pooled.files.template_variables or {})
            if own.shows(count):
                return own
        except TemplateError:
            pass
        if is_plain_language_model and family == "qwen3":
            return cls(ChatTemplate(_QWEN3_RERANKER, {}), {})
        raise SetupError(
            f"{where} reads its texts through a chat template, and has none that shows the "
            f"{' and '.join(_ROLES[count])} message{'s' * (count > 1)}",
            "name a file that has the template of its training with --tokenizer-config-path.",
        )

    def shows(self, count: int) -> bool:
        """Whether so many texts all reach the model."""
        try:
            text = self.render(_PROBES[:count], "")
        except TemplateError:
            return False
        return all(probe in text for probe in _PROBES[:count])

    def render(self, texts: Sequence[str], prompt: str) -> str:
        said = [*[("system", prompt)] * bool(prompt), *zip(_ROLES[len(texts)], texts, strict=True)]
        turns = [{"role": role, "content": text} for role, text in said]
        return self._template.render_turns(turns, self._variables)
