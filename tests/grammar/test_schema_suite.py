"""json-schema-org/JSON-Schema-Test-Suite: an accepted schema lets nothing invalid in, and has no dead end.

Run with -s to see the counts.
"""

import json
import random
import re
from collections import Counter

import pytest

from shard.grammar.loosening import loosen
from shard.grammar.scalars import FORMATS
from shard.grammar.widths import Width
from shard.grammar.worker import Worker
from tests.grammar.walks import admits, assert_walks_are_valid, source
from tests.support.peers import peer

DRAFTS = {
    "draft4": "http://json-schema.org/draft-04/schema#",
    "draft6": "http://json-schema.org/draft-06/schema#",
    "draft7": "http://json-schema.org/draft-07/schema#",
    "draft2019-09": "https://json-schema.org/draft/2019-09/schema",
    "draft2020-12": "https://json-schema.org/draft/2020-12/schema",
}
OPTIONAL = [
    "bignum",
    "ecmascript-regex",
    "non-bmp-regex",
    "id",
    "anchor",
    "unknownKeyword",
    "refOfUnknownKeyword",
]
ONLY_IN_JAVASCRIPT = re.compile(r"\\\\[pWD]")  # Python, which judges the walks, reads these differently


def groups(draft):
    folder = peer(f"JSON-Schema-Test-Suite/tests/{draft}")
    optional = [
        folder / "optional" / f"{name}.json" for name in [*OPTIONAL, *(f"format/{f}" for f in FORMATS)]
    ]
    for path in [*sorted(folder.glob("*.json")), *filter(lambda path: path.exists(), optional)]:
        for group in json.loads(path.read_text()):
            schema = group["schema"]
            yield {"$schema": DRAFTS[draft], **schema} if isinstance(schema, dict) else schema, group["tests"]


@pytest.mark.slow
@pytest.mark.parametrize("draft", DRAFTS)
def test_an_accepted_schema_admits_nothing_invalid_and_never_fails_half_way(draft):
    rng, counts, worker = random.Random(0), Counter(), Worker()
    for schema, tests in groups(draft):
        grammar, _ = worker.translate(source(json.dumps(schema)), Width, seconds=2)
        counts["accepted" if grammar else "refused"] += 1
        if not grammar:
            continue
        for test in tests:
            spellings = {json.dumps(test["data"], ensure_ascii=escaped) for escaped in (False, True)}
            is_admitted = any(admits(grammar, text) for text in spellings)
            assert test["valid"] or not is_admitted, (schema, test)
            counts["valid" if test["valid"] else "invalid", "admitted" if is_admitted else "kept out"] += 1
        if not ONLY_IN_JAVASCRIPT.search(json.dumps(schema)):
            counts["walks"] += assert_walks_are_valid(schema, grammar, rng, 5)
    print(draft, dict(counts))
    assert counts["accepted"] > counts["refused"]
    assert counts["valid", "admitted"] > 3 * counts["valid", "kept out"]
    assert counts["walks"] > 6 * counts["accepted"]


@pytest.mark.parametrize("draft", ["draft7", "draft2020-12"])
@pytest.mark.slow
def test_a_loosened_schema_is_accepted_unless_nothing_satisfies_it(draft):
    worker, all_groups = Worker(), list(groups(draft))
    assert len(all_groups) > 200
    for schema, tests in all_groups:
        refusal = worker.translate(source(json.dumps(loosen(schema))), Width, seconds=2).refusal
        assert not refusal or not any(test["valid"] for test in tests) or "too large to be" in refusal, schema
