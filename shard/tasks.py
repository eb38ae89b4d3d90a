"""What a model can be served for. The launcher, the plan, the front and the back ends all read these."""

from dataclasses import dataclass, replace

from shard.families.encoders import ENCODERS, describe_encoder
from shard.families.encoding_decoders import describe_as_encoder
from shard.families.settings import Config
from shard.model.architecture import Architecture, Head
from shard.model.splits import Whole
from shard.model.weights import Matrix, Projection
from shard.types import SetupError

CALL_TOKENS = 4096  # of pooled texts in one call, unless it has a single longer one


@dataclass(frozen=True)
class Scoring:
    """How a task that generates nothing scores a text: in one forward pass, with no cache and no sampler."""

    head_name: str  # for messages
    example_model: str
    example_body: str  # of a request to /invocations
    module: str = ""  # the head's, in a checkpoint
    outputs: tuple[str, ...] = ()  # the scores of each token. With none, a `Readout` pools their states
    window_tokens: int | None = None  # the default of --max-input-tokens, if not the model's own length
    batch_size: int = 128  # the default of --max-batch-size
    client_batch_size: int = 2048  # the default of --max-client-batch-size, which is OpenAI's limit
    concurrent_requests: int = 512  # the default of --max-concurrent-requests

    @property
    def pools(self) -> bool:
        return not self.outputs

    def head(self, hidden_size: int) -> Head:
        matrices = () if self.pools else (Matrix("head", self.module, Whole(len(self.outputs))),)
        return Head(Projection(matrices, hidden_size, is_biased=True))

    @property
    def other_model(self) -> str:
        return f"choose a model such as {self.example_model}."


@dataclass(frozen=True)
class Task:
    name: str  # as --task and the hub spell it
    loaders: tuple[str, ...]  # transformers' auto classes for it
    scoring: Scoring | None = None  # None for the task that generates
    other_names: tuple[str, ...] = ()  # the hub's, transformers' and vLLM's

    @property
    def title(self) -> str:
        return self.name.replace("-", " ")

    @property
    def generates(self) -> bool:
        return self.scoring is None

    @property
    def pools(self) -> bool:
        """Whether it gives one vector for a whole text."""
        return self.scoring is not None and self.scoring.pools

    def matches(self, config: Config) -> bool:
        """Whether the config says that the model was saved with this task's head."""
        endings = tuple(filter(None, (loader.removeprefix("AutoModel") for loader in self.loaders)))
        classes = config.get("architectures") or ()
        return bool(classes) and all(str(name).endswith(endings) for name in classes)

    def encoder(self, config: Config, where: str) -> Architecture:
        assert self.scoring is not None
        if (family := config.get("model_type", "")) in ENCODERS:
            return describe_encoder(config, where, self.scoring.head, self.scoring.other_model)
        if self.pools and (decoder := describe_as_encoder(config, where, self.scoring.other_model)):
            bare = self.scoring.head(decoder.hidden_size).projection
            return replace(decoder, head=replace(decoder.head, projection=bare))
        decoders = " and decoders such as qwen3" * self.pools
        raise SetupError(
            f"{self.title.capitalize()} serves {', '.join(ENCODERS)}{decoders}, and {where} has the "
            f"model_type {family}",
            self.scoring.other_model,
        )


GENERATE = Task(
    "text-generation",
    ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForVision2Seq"),
    other_names=("generate",),
)
EXTRACTION = Scoring(
    head_name="answer head",
    module="qa_outputs",
    outputs=("starts", "ends"),
    example_model="distilbert/distilbert-base-cased-distilled-squad",
    example_body='{"question": "How many apples?", "context": "Joe got 5 apples"}',
    window_tokens=384,
    batch_size=8,
    client_batch_size=64,
    concurrent_requests=128,
)
ANSWER = Task("question-answering", ("AutoModelForQuestionAnswering",), EXTRACTION)
EMBED = Task(
    "feature-extraction",
    ("AutoModel",),
    Scoring("dense layer", "sentence-transformers/all-MiniLM-L12-v2", '{"inputs": "A ferry leaves at noon"}'),
    ("sentence-similarity", "embed"),
)
CLASSIFY = Task(
    "text-classification",
    ("AutoModelForSequenceClassification",),
    Scoring(
        "classifier",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        '{"inputs": "What a fine day"}',
    ),
    ("sentiment-analysis", "classify"),
)
RANK = Task(  # it classifies pairs, with one label
    "text-ranking",
    CLASSIFY.loaders,
    Scoring(
        "scoring head",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        '{"query": "When is the ferry?", "texts": ["It rains", "The ferry leaves at noon"]}',
    ),
    ("score",),
)
TASKS = {task.name: task for task in (GENERATE, ANSWER, EMBED, CLASSIFY, RANK)}
