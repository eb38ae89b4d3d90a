"""A template that is rewritten for TGI's router says what it said before."""

import json
import shutil

import httpx
import pytest

from launcher.chat.errors import TemplateError
from launcher.chat.messages import Message
from launcher.chat.templates import ChatTemplate
from launcher.chat.tools import Tool, ToolOffer
from launcher.router.template import for_router
from shard.config import ShardConfig
from tests.support.peers import peer
from tests.support.routers import http_side
from tests.support.servers import router_for
from tests.support.shards import scripted_shard

CHAT = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Tromsø?"}]
# On each of these lines the router, left to itself, stops, fails, or writes other white space.
IDIOMS = """\
{%- generation -%} a {%- endgeneration -%}
{% set ns = namespace(word='b' if messages else '') %}
    {% if tools is iterable and tools | length %}tools{% endif %}
{% for place in range(messages | length - 1, -1, -1) %}{{ place }}{% endfor %}
{{ messages[0].get('functions', none) is none and ns.word }}
{{ '' | default('c', true) }}{{ (unset | default(none)) is none and 'd' }}
{{ messages[1].content | tojson(ensure_ascii=False) }}
"""
# These it reads, and must go on reading.
SYNTAX = """\
{% macro join(a, b="'\\\\") %}{{ a ~ b }}{% endmacro %}{% set kept %}}} {{ "{%" }}{% endset %}
{% for key, value in {'x': (1, 2.5)}.items() if key not in [1] %}{{ join(key) }}{{ value[-1] }}{% endfor %}
{% for m in messages[::-1] %}{% if not loop.first %}{{ m['role'][1:3] }}{% elif 3 - (2 - 1) == 2 %}e{% else %}
{% endif %}{% else %}none{% endfor %}{{ kept }}{{ (1 + 2) * 3 }}
"""
SAID = 'a10b\ncd\n"Tromsø?"\n' + "x'\\2.5eys}} {%9"


def render(source, *arguments):
    try:
        return ChatTemplate(source, {"bos_token": "<s>"}).render(
            [Message(**each) for each in CHAT], {}, *arguments
        )
    except TemplateError:
        return None


def test_jinja_reads_both_forms_alike():
    assert render(for_router(IDIOMS + SYNTAX)) == render(IDIOMS + SYNTAX) == SAID
    assert "generation" not in for_router(IDIOMS + SYNTAX)


@pytest.mark.parametrize("source", ["{% for %}", "{% filter upper %}a{% endfilter %}", "{{ f(*all) }}"])
def test_what_cannot_be_rewritten_is_left_as_it_is(source):
    assert for_router(source) == source


@pytest.mark.slow
def test_the_router_renders_it_as_transformers_does(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": IDIOMS + SYNTAX}))
    shape = {"max_batch_size": 1, "max_input_tokens": 100, "max_total_tokens": 120}
    with (
        scripted_shard(folder, "", **shape) as socket_path,
        http_side(ShardConfig(str(folder), socket_path=socket_path, **shape), router_for("v3")) as url,
    ):
        reply = httpx.post(f"{url}/chat_tokenize", json={"messages": CHAT}, trust_env=False)
    assert reply.json().get("templated_text") == SAID, reply.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["muse-glimmer", "google-gemma-4-31B-it"])
def test_a_real_template_keeps_its_meaning(name):
    source, tools = peer(f"chat-templates/{name}.jinja").read_text(), ToolOffer([Tool("now")]).listing()
    assert for_router(source) != source
    assert CHAT[1]["content"] in (said := render(source, tools))
    assert render(for_router(source), tools) == said
