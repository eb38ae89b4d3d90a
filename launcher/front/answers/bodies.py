"""The bodies that Hugging Face's inference toolkit takes for this task, and their limits."""

from typing import Annotated, NamedTuple

from pydantic import Field

from launcher.front.answers.spans import Search
from launcher.front.core.bodies import Body, Items, parse
from launcher.front.core.errors import invalid
from shard.tasks import EXTRACTION

MAX_QUESTION_CHARACTERS = 4000
MAX_CONTEXT_CHARACTERS = 200_000  # of one request, with a context counted once for each of its questions
MAX_WINDOWS = 1024  # of one request
MAX_TOP_K = 100


Positive = Annotated[int, Field(ge=1, lt=2**31)]


class AnswerParameters(Body):
    top_k: Annotated[int, Field(ge=1, le=MAX_TOP_K)] = Search().top_k
    max_answer_len: Positive = Search().max_answer_len
    handle_impossible_answer: bool = Search().handle_impossible_answer
    align_to_words: bool = Search().align_to_words
    doc_stride: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    max_seq_len: Positive | None = None

    advice = {"max_question_len": "a question is never cut, so leave it out"}  # noqa: RUF012

    @property
    def search(self) -> Search:
        return Search(*(getattr(self, name) for name in Search._fields))


class Questions(Body):
    """Several questions share one context, or have one each."""

    question: str | Items[str]
    context: str | Items[str]

    advice = dict.fromkeys(AnswerParameters.model_fields, "put it under `parameters`, at the top of the body")


class BareBody(Questions):
    parameters: AnswerParameters = AnswerParameters()

    ignored = frozenset({"options"})  # the hub's clients ask in it for a model that is loaded, or no cache


class InputsBody(Body):
    inputs: Questions | Items[Questions]
    parameters: AnswerParameters = AnswerParameters()

    ignored, advice = BareBody.ignored, Questions.advice


class _ListBody(InputsBody):
    inputs: Items[Questions]


class _ObjectBody(InputsBody):
    inputs: Questions


class Asked(NamedTuple):
    pairs: list[tuple[str, str]]  # each question with its context
    parameters: AnswerParameters


def read_body(document: object, most_questions: int) -> Asked:
    body: BareBody | _ListBody | _ObjectBody
    if isinstance(document, list):
        document = {"inputs": document}
    keys = document if isinstance(document, dict) else {}
    if isinstance(keys.get("inputs"), str) or keys.keys() & {"messages", "prompt"}:
        raise invalid(f"this server answers questions and generates no text: send {EXTRACTION.example_body}")
    # The shape is chosen here, so that an error speaks of the one that the client meant.
    if "inputs" not in keys:
        body = parse(BareBody, document)
        groups: list[Questions] = [body]
    elif isinstance(keys["inputs"], list):
        _check_count(len(keys["inputs"]), most_questions)
        body = parse(_ListBody, document)
        groups = body.inputs
    else:
        body = parse(_ObjectBody, document)
        groups = [body.inputs]
    pairs = [pair for group in groups for pair in _pairs(group)]
    _check_count(len(pairs), most_questions)
    if (longest := max(len(question) for question, _ in pairs)) > MAX_QUESTION_CHARACTERS:
        raise invalid(f"`question` must have at most {MAX_QUESTION_CHARACTERS} characters, and has {longest}")
    if (total := sum(len(context) for _, context in pairs)) > MAX_CONTEXT_CHARACTERS:
        counted = ", counted once for each question" if len(pairs) > 1 else ""
        raise invalid(
            f"`context` must have at most {MAX_CONTEXT_CHARACTERS} characters in one request, and has "
            f"{total}{counted}: split it over several requests"
        )
    return Asked(pairs, body.parameters)


def _pairs(group: Questions) -> list[tuple[str, str]]:
    questions = [group.question] if isinstance(group.question, str) else group.question
    contexts = [group.context] * len(questions) if isinstance(group.context, str) else group.context
    if len(questions) != len(contexts):
        raise invalid(
            f"there are {len(questions)} question(s) and {len(contexts)} context(s): "
            "give one context, or one for each question"
        )
    for name, texts in (("question", questions), ("context", contexts)):
        if not texts or not all(text.strip() for text in texts):
            raise invalid(f"`{name}` cannot be empty")
    return list(zip(questions, contexts, strict=True))


def _check_count(count: int, most: int) -> None:
    if not 1 <= count <= most:
        raise invalid(
            f"a request must have from 1 to {most} questions (--max-client-batch-size), and this has {count}"
        )
