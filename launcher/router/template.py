"""A chat template, written anew in the part of Jinja that TGI's router reads as transformers does.

The router has an old MiniJinja. It keeps the white space around tags, stops at start-up over syntax that
it lacks, and fails on a few idioms of Python's. So all text becomes string literals, each operand gets
parentheses, and those idioms are spelt otherwise.
"""

import json
from collections.abc import Iterable

from jinja2 import TemplateSyntaxError, nodes

from launcher.chat.templates import parse_template

_COMPARISONS = {
    "eq": "==", "ne": "!=", "gt": ">", "gteq": ">=", "lt": "<", "lteq": "<=", "in": "in", "notin": "not in",
}  # fmt: skip
_MINUS_ONE = nodes.Neg(nodes.Const(1))


class _UnknownError(Exception):
    """The template has a construct that is not written here."""


def for_router(source: str) -> str:
    """One that cannot be rewritten is left for the router to judge."""
    try:
        return _block(parse_template(source).body)
    except (_UnknownError, TemplateSyntaxError, RecursionError):
        return source


def _block(body: Iterable[nodes.Node]) -> str:
    return "".join(map(_statement, body))


def _tag(words: str, body: Iterable[nodes.Node] = ()) -> str:
    return f"{{% {words} %}}{_block(body)}"


def _statement(node: nodes.Node) -> str:
    match node:
        case nodes.Output():
            return "".join(f"{{{{ {_value(each)} }}}}" for each in node.nodes)
        case nodes.If():
            others = "".join(_tag(f"elif {_value(each.test)}", each.body) for each in node.elif_)
            return _tag(f"if {_value(node.test)}", node.body) + others + _otherwise(node) + _tag("endif")
        case nodes.For(recursive=False):
            test = f" if {_value(node.test)}" if node.test else ""
            loop = _tag(f"for {_value(node.target)} in {_value(node.iter)}{test}", node.body)
            return loop + _otherwise(node) + _tag("endfor")
        case nodes.Assign():
            return _tag(f"set {_value(node.target)} = {_value(node.node)}")
        case nodes.AssignBlock(filter=None):
            return _tag(f"set {_value(node.target)}", node.body) + _tag("endset")
        case nodes.Macro():
            defaults = [""] * (len(node.args) - len(node.defaults)) + [
                f"={_value(each)}" for each in node.defaults
            ]
            names = ", ".join(each.name + default for each, default in zip(node.args, defaults, strict=True))
            return _tag(f"macro {node.name}({names})", node.body) + _tag("endmacro")
        case nodes.Break() | nodes.Continue():
            return _tag(type(node).__name__.lower())
    raise _UnknownError


def _otherwise(node: nodes.If | nodes.For) -> str:
    return _tag("else", node.else_) if node.else_ else ""


def _value(node: nodes.Node) -> str:
    """In a form that can stand as an operand, or before a dot."""
    match node:
        case nodes.TemplateData(data=text) | nodes.Const(value=str() as text):
            inside = json.dumps(text, ensure_ascii=False)[1:-1]
            return "'" + inside.replace("'", "\\'") + "'"
        case nodes.Const():
            return repr(node.value).lower()
        case nodes.Name():
            return node.name
        case nodes.NSRef():
            return f"{node.name}.{node.attr}"
        case nodes.List():
            return f"[{', '.join(map(_value, node.items))}]"
        case nodes.Tuple():
            return f"({', '.join(map(_value, node.items))}{',' * (len(node.items) == 1)})"
        case nodes.Dict():
            return "{ " + ", ".join(f"{_value(each.key)}: {_value(each.value)}" for each in node.items) + " }"
        case nodes.Getattr():
            return f"{_value(node.node)}.{node.attr}"
        case nodes.Getitem(arg=nodes.Slice() as cut):
            # The router itself rewrites `[::-1]`, if it is spelt just so.
            start, stop, step = (_operation(each) if each else "" for each in (cut.start, cut.stop, cut.step))
            return f"({_value(node.node)}[{start}:{stop}{':' * bool(step)}{step}])"
        case nodes.Getitem():
            return f"{_value(node.node)}[{_value(node.arg)}]"
        # Its `get` takes no default, and its `default` takes neither none nor a second argument.
        case nodes.Call(node=nodes.Getattr(attr="get", node=mapping), args=[key, default]):
            return _or_else(f"{_value(mapping)}[{_value(key)}]", default)
        case nodes.Filter(name="default", node=nodes.Expr() as given, args=[default], kwargs=[]):
            return _or_else(_value(given), default)
        case nodes.Filter(
            name="default", node=nodes.Expr() as given, args=[default, nodes.Const(value=True)]
        ):
            return f"({_value(given)} or {_value(default)})"
        case nodes.Call(node=nodes.Name(name="range"), args=[first, *rest]) if rest == [_MINUS_ONE] * 2:
            return f"(range({_value(first)} + 1) | reverse)"  # its `range` takes no negative number
        case nodes.Call():
            return f"{_value(node.node)}({_arguments(node)})"
    return f"({_operation(node)})"


def _or_else(given: str, default: nodes.Node) -> str:
    return f"({given} if ({given} is defined) else {_value(default)})"


def _operation(node: nodes.Node) -> str:
    match node:
        case nodes.BinExpr():
            # A long sum would nest deeper than the router allows.
            left = _operation(node.left) if type(node.left) is type(node) else _value(node.left)
            return f"{left} {node.operator} {_value(node.right)}"
        case nodes.UnaryExpr():
            return f"{node.operator}{' ' * node.operator.isalpha()}{_value(node.node)}"
        case nodes.Concat():
            return " ~ ".join(map(_value, node.nodes))
        case nodes.Compare():
            lefts = [node.expr, *(each.expr for each in node.ops)]
            pairs = zip(lefts, node.ops, strict=False)
            return " and ".join(f"{_value(a)} {_COMPARISONS[b.op]} {_value(b.expr)}" for a, b in pairs)
        case nodes.CondExpr():
            otherwise = f" else {_value(node.expr2)}" if node.expr2 else ""
            return f"{_value(node.expr1)} if {_value(node.test)}{otherwise}"
        case nodes.Test(name="iterable"):  # there, none is iterable and has no length
            return f"({_value(node.node)} is iterable) and ({_value(node.node)} is not none)"
        case nodes.Test() | nodes.Filter() if node.node:
            sign, arguments = "is" if isinstance(node, nodes.Test) else "|", _arguments(node)
            return f"{_value(node.node)} {sign} {node.name}" + f"({arguments})" * bool(arguments)
        case nodes.Const() | nodes.Name() | nodes.Getattr() | nodes.Getitem() | nodes.Call():
            return _value(node)
    raise _UnknownError


def _arguments(node: nodes.Call | nodes.Filter | nodes.Test) -> str:
    if node.dyn_args or node.dyn_kwargs:
        raise _UnknownError
    # Its `tojson` knows no such keyword, and writes other scripts as they are.
    named = (f"{each.key}={_value(each.value)}" for each in node.kwargs if each.key != "ensure_ascii")
    return ", ".join([*map(_value, node.args), *named])
