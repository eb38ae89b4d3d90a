"""Small chat templates with the habits of real ones, and a tiny model that has one."""

import json
import shutil
from contextlib import contextmanager

from tokenizers import Tokenizer

from tests.support.fronts import running_front
from tests.support.shards import scripted_shard

_LISTING = "{% if tools %}TOOLS {{ tools | tojson }}\n{% endif %}"
_NAMED = '{"name": "{{ call.function.name }}", '

HERMES = (
    _LISTING + "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for call in m.tool_calls %}"
    "<tool_call>\n" + _NAMED + '"arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}</{{ m.role }}>{% endfor %}<assistant>"
)
# One call a turn, and the words beside it are dropped.
LLAMA = (
    _LISTING + "{% for m in messages %}<{{ m.role }}>{% if m.tool_calls %}"
    "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at once') }}{% endif %}"
    "{% set call = m.tool_calls[0] %}" + _NAMED + '"parameters": {{ call.function.arguments | tojson }}}'
    "{% else %}{{ m.content | trim }}{% endif %}</{{ m.role }}>{% endfor %}<assistant>"
)
# Turns must alternate, ids have nine characters, and the system message shows only before a last question.
MISTRAL = (
    _LISTING + "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set turn = namespace(user=true) %}{% for m in messages[1 if system else 0:] %}"
    "{% if m.tool_calls %}[TOOL_CALLS][{% for call in m.tool_calls %}"
    "{% if call.id | length != 9 %}{{ raise_exception('Bad id') }}{% endif %}"
    + _NAMED + '"arguments": {{ call.function.arguments | tojson }}, "id": "{{ call.id }}"}{% endfor %}]'
    "{% elif m.role == 'tool' %}[RESULT {{ m.tool_call_id }}]{{ m.content }}{% else %}"
    "{% if (m.role == 'user') != turn.user %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    "{% set turn.user = not turn.user %}[{{ m.role }}]{{ system if loop.last }}{{ m.content }}"
    "{% endif %}{% endfor %}"
)  # fmt: skip
SILENT = (
    "{% for m in messages if m.role in ('system', 'user', 'assistant') %}"
    "<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
)
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}<{{ m.role }}>{{ m.content }}{% endfor %}"
)


@contextmanager
def templated_front(model_dir, folder, template, script, **config):
    """A front whose scripted model has this template, and Mistral's special token for calls."""
    folder = shutil.copytree(model_dir, folder / "model")
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps({**json.loads(settings.read_text()), "chat_template": template}))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    text = json.dumps(tokenizer).replace('"<|eot|>"', '"[TOOL_CALLS]"').replace('"<unk>"', '"</think>"')
    Tokenizer.from_str(text).save(str(folder / "tokenizer.json"))
    for name in ("config.json", "generation_config.json"):
        config_file = folder / name
        config_file.write_text(json.dumps({**json.loads(config_file.read_text()), "eos_token_id": 2}))
    shard = scripted_shard(folder, script, max_input_tokens=1500, max_total_tokens=1800)
    with shard as socket_path, running_front(socket_path, folder, **config) as client:
        yield client
