"""A request's tools under the names that the model sees, and the ones of them that it may call."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import Discriminator, Field, Tag

from launcher.chat.errors import ToolError
from launcher.chat.messages import Items, Name, Part
from launcher.chat.tools import Tool, ToolOffer
from launcher.front.core.bodies import Body
from launcher.front.openai.bodies import kind_of_choice
from launcher.front.openai.responses.tool_kinds import (
    ClientTool,
    CustomTool,
    HostedTool,
    ListedTool,
    Namespace,
    is_hosted,
)
from launcher.limits import MAX_NAME_CHARACTERS, MAX_TOOLS
from shard.types import MAX_GRAMMAR_CHARACTERS

_DEFAULT_NAMESPACE = "functions"  # where OpenAI's models find the tools that have none


class Address(NamedTuple):
    """A tool as the client knows it."""

    kind: str
    name: str
    namespace: str | None = None

    @property
    def spelling(self) -> str:
        """A dot would be shorter, but models are trained on names that have none."""
        if not self.namespace or self.namespace == _DEFAULT_NAMESPACE:
            return self.name
        return f"{self.namespace.removesuffix('__')}__{self.name}"


class Reference(Part):
    type: Name = "function"
    name: Name | None = Field(default=None, description="Of a function, a custom tool or a namespace.")
    namespace: Name | None = None

    @property
    def address(self) -> Address:
        return Address(self.type, self.name or self.type, self.namespace)


class AllowedReferences(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Reference] = Field(max_length=MAX_TOOLS)


Choice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("word")]
    | Annotated[Reference, Tag("one")]
    | Annotated[AllowedReferences, Tag("some")],
    Discriminator(kind_of_choice),
]


class _Entry(NamedTuple):
    tool: ClientTool
    namespace: Namespace | None
    is_deferred: bool


class Toolbox:
    """Raises ToolError."""

    def __init__(self, listed: Sequence[ListedTool]) -> None:
        self.addresses: dict[str, Address] = {}  # by the name that the model sees
        self._names: dict[Address, str] = {}
        self._entries: dict[Address, _Entry] = {}
        self._clashes: Counter[str] = Counter()
        self._hosted: set[str] = set()
        self._indirect: set[str] = set()  # the names of the tools that only a hosted program may call
        for address, entry in self._flattened(listed):
            if address in self._entries:
                raise ToolError(f"each tool needs a name of its own, and two are named {address.name}")
            self._add(address, entry)

    def load(self, tools: Sequence[ListedTool]) -> None:
        """Adds tools from the conversation, where a later one replaces its namesake."""
        for address, entry in self._flattened(tools):
            self._add(address, entry)

    def reveal(self, found: Sequence[ListedTool]) -> list[str]:
        """Loads what a search found, and names it: in full only once, so that repeats cost little."""
        names = []
        for address, entry in self._flattened(found):
            is_new = address not in self._entries or self._entries[address].is_deferred
            self._add(address, entry._replace(is_deferred=False))
            names.append(self._names[address] if is_new else address.name)
        return names

    def name_of(self, address: Address) -> str:
        """An earlier call's tool may be gone."""
        return self._names.get(address, address.spelling)

    def offer(self, choice: Choice, several: bool | None) -> ToolOffer | None:
        if isinstance(choice, str):
            mode, hosted = choice, self._hosted
            # With no search that could find them, deferred tools would be out of reach.
            can_search = any(address.kind == "tool_search" for address in self._entries)
            chosen = {key for key, entry in self._entries.items() if not (entry.is_deferred and can_search)}
        elif isinstance(choice, Reference):
            mode, several = "required", False
            chosen, hosted = self._find([choice])
        else:
            mode = choice.mode
            chosen, hosted = self._find(choice.tools)
        if mode == "required" and hosted and not chosen:
            raise ToolError(
                f"`tool_choice` demands the hosted tool `{min(hosted)}`, and this server runs no tools: "
                "offer one that the client runs, such as a `function`"
            )
        if mode == "required" and not chosen and (self._entries or self._indirect):
            raise ToolError(
                "`tool_choice` demands a call, but the model may call none of the `tools`: "
                "allow one that has no `defer_loading`, and has `direct` among any `allowed_callers`"
            )
        self._check_regexes(chosen)
        return ToolOffer.of([*self._functions(chosen)], mode, several=several)

    def _check_regexes(self, chosen: set[Address]) -> None:
        """Before they are translated, which makes them longer."""
        tools = (self._entries[address].tool for address in chosen)
        size = sum(len(tool.regex or "") for tool in tools if isinstance(tool, CustomTool))
        if size > MAX_GRAMMAR_CHARACTERS:
            raise ToolError(
                f"the `regex` formats must have at most {MAX_GRAMMAR_CHARACTERS} characters, not {size}"
            )

    def _flattened(self, tools: Iterable[ListedTool]) -> Iterator[tuple[Address, _Entry]]:
        for listed in tools:
            if isinstance(listed, HostedTool):
                self._hosted.add(listed.type)
                continue
            group = listed if isinstance(listed, Namespace) else None
            for tool in listed.tools if isinstance(listed, Namespace) else [listed]:
                if tool.is_direct:
                    address = Address(tool.type, tool.own_name, group.name if group else None)
                    yield address, _Entry(tool, group, bool(tool.defer_loading))
                else:
                    self._indirect.add(tool.own_name)

    def _add(self, address: Address, entry: _Entry) -> None:
        self._entries[address] = entry
        if len(self._entries) > MAX_TOOLS:
            raise ToolError(f"a request may have at most {MAX_TOOLS} tools, with namespaces and `input`")
        if address not in self._names:
            name = wanted = address.spelling
            while name in self.addresses:
                self._clashes[wanted] += 1
                name = f"{wanted}_{self._clashes[wanted] + 1}"
            if len(name) > MAX_NAME_CHARACTERS:
                raise ToolError(
                    f"a tool's name, with its namespace, must have at most {MAX_NAME_CHARACTERS} characters"
                )
            self._names[address], self.addresses[name] = name, address

    def _find(self, references: Iterable[Reference]) -> tuple[set[Address], set[str]]:
        """The tools that these mean, and the kinds of the hosted ones among them."""
        meanings: dict[Address, list[Address]] = defaultdict(list)  # of all but a tool's full address
        for address in self._entries:
            if namespace := address.namespace:
                meanings[Address("namespace", namespace)].append(address)
                meanings[Address(address.kind, address.name)].append(address)
                meanings[Address(address.kind, f"{namespace}.{address.name}")].append(address)
        chosen, hosted = set(), set()
        for asked in dict.fromkeys(reference.address for reference in references):
            found = [asked] if asked in self._entries else meanings.get(asked, [])
            if len(found) > 1 and asked.kind != "namespace":
                raise ToolError(f"several namespaces have a tool named {asked.name}: give its `namespace`")
            if found:
                chosen.update(found)
            elif is_hosted(asked.kind) or asked.kind in self._hosted:
                hosted.add(asked.kind)
            elif asked.name in self._indirect:
                raise ToolError(f"`tool_choice` names {asked.name}: add `direct` to its `allowed_callers`")
            else:
                raise ToolError(f"`tool_choice` names the `{asked.kind}` tool {asked.name}, not in `tools`")
        return chosen, hosted

    def _functions(self, chosen: set[Address]) -> Iterator[Tool]:
        described = set()  # namespaces: a description in each of their tools would multiply the prompt
        for address, (tool, group, _) in self._entries.items():
            if address in chosen:
                function = tool.as_function()
                about = function.description
                if group and group.description and group.name not in described:
                    described.add(group.name)
                    about = f"{about}\n\nAbout all the tools of {group.name}: {group.description}".strip()
                yield function._replace(name=self._names[address], description=about)
