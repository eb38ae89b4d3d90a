"""GLM 4.5 and later: <tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>."""

from launcher.chat.call_format import CallFormat, Members
from launcher.chat.marks import NAME, mark, optional

# Only the next tag's `<` shows that a name has ended, so each part ends with that of the next.
GLM = CallFormat(
    "glm",
    opening=mark("<tool_call>~"),
    head=mark(NAME, "\n<"),
    members=Members(
        before_name=mark("arg_key>"),
        name=r"[^<\n]+",
        after_name=mark("</arg_key>\n<arg_value>"),
        between=mark("\n<"),
        closing=mark(optional("\n<"), "/tool_call>"),
        value_end="</arg_value>",
    ),
    is_python=True,
)
