"""What a model can be served for. The launcher, the plan, the front and the back ends all read these."""

from dataclasses import dataclass

from shard.families.encoders import ENCODERS, describe_encoder
from shard.families.settings import Config
from shard.model.architecture import Architecture, Head
from shard.model.splits import Whole
from shard.model.weights import Matrix, Projection
from shard.types import SetupError


@dataclass(frozen=True)
class Scoring:
    """How a task that generates nothing scores a text: in one forward pass, with no cache and no sampler."""

    head_name: str  # for messages
    module: str  # the head's, in a checkpoint
    outputs: tuple[str, ...]  # the scores of each token
    example_model: str
    example_body: str  # of a request to /invocations
    window_tokens: int  # the default of --max-input-tokens
    batch_size: int  # the default of --max-batch-size
    client_batch_size: int  # the default of --max-client-batch-size

    def head(self, hidden_size: int) -> Head:
        matrix = Matrix("head", self.module, Whole(len(self.outputs)))
        return Head(Projection((matrix,), hidden_size, is_biased=True))

    @property
    def other_model(self) -> str:
        return f"choose a model such as {self.example_model}."


@dataclass(frozen=True)
class Task:
    name: str  # as --task and the hub spell it
    loaders: tuple[str, ...]  # transformers' auto classes for it
    scoring: Scoring | None = None  # None for the task that generates

    @property
    def title(self) -> str:
        return self.name.replace("-", " ")

    @property
    def generates(self) -> bool:
        return self.scoring is None

    def matches(self, config: Config) -> bool:
        """Whether the config says that the model was saved for this task."""
        endings = tuple(loader.removeprefix("AutoModel") for loader in self.loaders)
        classes = config.get("architectures") or ()
        return bool(classes) and all(str(name).endswith(endings) for name in classes)

    def encoder(self, config: Config, where: str) -> Architecture:
        assert self.scoring is not None
        if (family := config.get("model_type", "")) not in ENCODERS:
            raise SetupError(
                f"{self.title.capitalize()} serves {', '.join(ENCODERS)}, and {where} has the "
                f"model_type {family}",
                self.scoring.other_model,
            )
        return describe_encoder(config, where, self.scoring.head, self.scoring.other_model)


GENERATE = Task(
    "text-generation", ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForVision2Seq")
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
)
ANSWER = Task("question-answering", ("AutoModelForQuestionAnswering",), EXTRACTION)
TASKS = {task.name: task for task in (GENERATE, ANSWER)}


def task_of(config: Config) -> Task:
    """The task that a model was saved for. A model that names none is taken to generate."""
    return next((task for task in TASKS.values() if task.matches(config)), GENERATE)
