"""/tokenize."""

from launcher.front.core.bodies import Document
from launcher.front.core.reply_writer import Reply
from launcher.front.core.service import Service
from launcher.front.core.token_spans import token_spans
from launcher.front.tgi.generate import read_body


async def tokenize(service: Service, document: Document, reply: Reply) -> None:
    body = await read_body(service, document)
    adapter = service.model.adapter(body.parameters.adapter_id)
    await reply.json_text(await token_spans(service, document.caller, adapter, body.inputs, True, reply))
