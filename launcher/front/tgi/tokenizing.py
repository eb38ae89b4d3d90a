"""/tokenize."""

from launcher.front.core.bodies import Document
from launcher.front.core.reply_writer import Reply
from launcher.front.core.service import Service
from launcher.front.core.token_spans import token_spans
from launcher.front.tgi.bodies import GenerateBody


async def tokenize(service: Service, document: Document, reply: Reply) -> None:
    body = await service.parse(GenerateBody, document)
    await reply.json_text(await token_spans(service, body.inputs, True, reply))
