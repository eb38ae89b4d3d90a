"""From a request's body to its answers."""

import time
from functools import partial
from itertools import islice

from loguru import logger

from launcher.front.answers import bodies
from launcher.front.answers.spans import Answer, Passage, Search, best_answers
from launcher.front.core.bodies import Document
from launcher.front.core.encoding import EncodingService
from launcher.front.core.errors import invalid
from launcher.front.core.reply_writer import Reply
from launcher.front.core.request_ids import request_id
from shard.backends.base import Rows
from shard.types import RequestError

_BYTES_PER_TOKEN = 32  # of a window: its tokens with their offsets, and their logits
_SPANS_PER_CHARACTER = 50  # that can be scored in the time that one character takes to tokenise


async def answer(service: EncodingService, document: Document, reply: Reply) -> None:
    with service.places.hold(document.caller):
        answers = await _answers(service, document, reply)
    # Like the pipeline behind the toolkit, give one answer or one question's result without a list.
    results = [each[0] if len(each) == 1 else each for each in answers]
    await reply.json(results[0] if len(results) == 1 else results)


def limits_of_answers(service: EncodingService) -> dict[str, int]:
    return {
        "max_question_characters": bodies.MAX_QUESTION_CHARACTERS,
        "max_context_characters": bodies.MAX_CONTEXT_CHARACTERS,
        "max_windows": bodies.MAX_WINDOWS,
        "max_top_k": bodies.MAX_TOP_K,
    }


async def _answers(service: EncodingService, document: Document, reply: Reply) -> list[list[Answer]]:
    arrived_at, most = time.monotonic(), service.config.max_client_batch_size
    asked = await service.compute(document.size // 10, partial(bodies.read_body, document.value, most))
    characters = sum(len(question) + len(context) for question, context in asked.pairs)
    passages = await service.compute(characters, partial(_passages, service, asked))
    count = sum(map(len, passages))
    tokens = sum(len(passage) * passage.window(0).shape[1] for passage in passages)
    reply.reserve(tokens * _BYTES_PER_TOKEN)
    validation = time.monotonic() - arrived_at

    windows = (passage.window(number) for passage in passages for number in range(len(passage)))
    scores, search = await service.encode(windows, count), asked.parameters.search
    spans = tokens * min(search.max_answer_len, service.limits.max_input_tokens)
    cost = spans // _SPANS_PER_CHARACTER + count * search.top_k * 10
    answers = await service.compute(cost, partial(_search_all, passages, scores, search))

    seconds = time.monotonic() - arrived_at
    service.metrics.record_request(tokens, validation, seconds)
    logger.info(
        f"Request {request_id.get()}: Answered {len(passages)} question(s) "
        f"from {count} window(s) in {seconds:.3f} s"
    )
    return answers


def _passages(service: EncodingService, asked: bodies.Asked) -> list[Passage]:
    longest = service.limits.max_input_tokens
    length, stride = asked.parameters.max_seq_len or longest, asked.parameters.doc_stride
    if length > longest:
        raise invalid(f"`max_seq_len` must be at most {longest} (--max-input-tokens), and is {length}")
    passages = []
    for number, (question, context) in enumerate(asked.pairs, 1):
        try:
            passages.append(Passage(service.tokenizer, question, context, length, stride))
        except RequestError as error:
            raise invalid(str(error) + (f" (in question {number})" if asked.pairs[1:] else "")) from None
        if (unknown := int(passages[-1].tokens[0].max())) >= service.vocab_size:
            raise invalid(f"the model has no embedding for `{service.tokenizer.id_to_token(unknown)}`")
    if (windows := sum(map(len, passages))) > bodies.MAX_WINDOWS:
        raise invalid(
            f"a request may take at most {bodies.MAX_WINDOWS} windows, and this takes {windows}: "
            "lower `doc_stride`, or split the context over several requests"
        )
    return passages


def _search_all(passages: list[Passage], scores: list[Rows], search: Search) -> list[list[Answer]]:
    each = iter(scores)
    return [best_answers(passage, list(islice(each, len(passage))), search) for passage in passages]
