"""Assorted JSON schemas. Strings and arrays are bounded, so that a random model finishes them."""

import jsonschema


def record(optional=(), **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [p for p in properties if p not in optional],
    }


def array(items, least, most):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


WORD = {"type": "string", "maxLength": 4}
FLAG = {"type": "boolean"}
DIGITS = {"type": "string", "pattern": "^[0-9]{2}-[a-c]$"}

SCHEMAS = {
    "flat": record(name=WORD, ok=FLAG),
    "nested": record(a=record(b=record(c=WORD), d=FLAG)),
    "enum": record(unit={"enum": ["°C", "°F", "a.b", 3, None]}),
    "array": record(tags=array(WORD, 1, 3)),
    "array of objects": record(rows=array(record(x=FLAG), 0, 2)),
    "optional": record(("a", "c"), a=FLAG, b=WORD, c={"type": "null"}),
    "numbers": record(n={"type": "integer"}, x={"type": "number"}),
    "union": record(v={"anyOf": [FLAG, WORD, array(FLAG, 1, 2)]}),
    "pattern and const": record(code=DIGITS, kind={"const": "é(1)"}),
    "reference": {**record(p={"$ref": "#/$defs/p"}, q={"$ref": "#/$defs/p"}), "$defs": {"p": record(x=FLAG)}},
}

TOOLS = [
    {
        "type": "function",
        "function": {"name": "rain", "description": "Rain", "parameters": record(city=WORD)},
    },
    {"type": "function", "function": {"name": "lamp", "description": "Lamp", "parameters": record(on=FLAG)}},
]


def validate_call(name, arguments):

    (function,) = [tool["function"] for tool in TOOLS if tool["function"]["name"] == name]
    jsonschema.validate(arguments, function["parameters"])
