"""/tokenize and /chat_tokenize."""

from itertools import accumulate

from tokenizers import Tokenizer

from launcher.front.bodies import Document, GenerateBody
from launcher.front.exchange import Reply, to_json
from launcher.front.openai.bodies import ChatBody
from launcher.front.openai.chat import render_prompt
from launcher.front.openai.tools import ToolOffer
from launcher.front.replies import TokenSpan
from launcher.front.service import Service


async def tokenize(service: Service, document: Document, reply: Reply) -> None:
    text = (await service.parse(GenerateBody, document)).inputs
    await reply.json_text(
        await service.compute(len(text), lambda: _spans_json(service.tokenizer, text, True))
    )


async def chat_tokenize(service: Service, document: Document, reply: Reply) -> None:
    body = await service.parse(ChatBody, document)
    text = await service.compute(document.size, lambda: render_prompt(service, body, ToolOffer.of(body)))
    spans = await service.compute(len(text), lambda: _spans_json(service.tokenizer, text, False))
    await reply.json_text(f'{{"tokenize_response":{spans},"templated_text":{to_json(text)}}}')


def _spans_json(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> str:
    [encoding] = tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
    byte_at = [0, *accumulate(len(character.encode()) for character in text)]
    spans = (
        TokenSpan(id=token_id, text=text[start:stop], start=byte_at[start], stop=byte_at[stop])
        for token_id, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True)
    )
    # One call for a whole long list would hold the interpreter's lock, and with it the event loop.
    return "[" + ",".join(to_json(span) for span in spans) + "]"
