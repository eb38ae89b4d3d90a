"""One row of the table of settings."""

from dataclasses import MISSING, dataclass, fields, replace
from enum import Enum

from launcher.http_config import HttpConfig
from launcher.settings import values
from shard.config import GraphSetting, ShardConfig

_FIELD_DEFAULTS = {each.name: each.default for record in (ShardConfig, HttpConfig) for each in fields(record)}


class Group(Enum):
    MODEL = "Model"
    SHAPE = "Device and shape"
    SHARD = "Shard"
    HTTP = "HTTP"
    ROUTER = "TGI's router only"
    PROCESS = "Process"
    LOGS = "Logs"
    NOTED = "Noted and ignored"
    REFUSED = "Refused"


@dataclass(frozen=True)
class Setting:
    """Any flag beats any variable, which beats a fallback. Names of equal rank must agree."""

    name: str
    group: Group
    help: str
    parse: values.Parser = values.text
    flags: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    fallbacks: tuple[str, ...] = ()  # in order of preference
    default: str = ""  # as shown to people
    secret: bool = False
    fix: str = ""  # for a refused setting: what to do instead
    harmless: tuple[str, ...] = ()  # for a refused setting: the values that ask for nothing
    is_built_in: bool = False  # whether only the built-in front honours it
    changes_vectors: bool = False  # for a refused setting: only a model that embeds refuses it

    @property
    def is_switch(self) -> bool:
        return self.parse is values.boolean

    @property
    def negations(self) -> tuple[str, ...]:
        """`--no-` flags, for the switches that may be on by default."""
        if self.is_switch and self.default not in ("", "off"):
            return (f"--no-{self.flags[0][2:]}",)
        return ()


def setting(
    name: str,
    group: Group,
    parse: values.Parser,
    help: str,
    default: str = "",
    *,
    also: str = "",
    variable: str | None = None,
    fallbacks: str = "",
    secret: bool = False,
    fix: str = "",
    harmless: str = "",
) -> Setting:
    """A setting with TGI's spelling, `--its-name` and ITS_NAME, and `also` more flags and variables.

    Unless `default` describes it, its default is that of the field which it fills.
    """
    if not default and (value := _FIELD_DEFAULTS.get(name)) not in (None, (), "", MISSING):
        default = ("on" if value else "off") if isinstance(value, bool) else show(value)
    names = [f"--{name.replace('_', '-')}", name.upper() if variable is None else variable, *also.split()]
    flags = tuple(each for each in names if each.startswith("-"))
    variables = tuple(each for each in names if each and each not in flags)
    return Setting(
        name, group, help, parse, flags, variables, tuple(fallbacks.split()), default, secret, fix,
        tuple(harmless.split()),
    )  # fmt: skip


def own(name: str, group: Group, parse: values.Parser, help: str, default: str = "") -> Setting:
    """A setting that TGI lacks. Its variable has a prefix, so that no stray BACKEND or ROUTER sets it."""
    return setting(name, group, parse, help, default, variable=f"NEURON_SHARD_{name.upper()}")


def built_in(name: str, parse: values.Parser, help: str, default: str = "") -> Setting:
    """One of ours that TGI's router cannot honour."""
    return replace(own(name, Group.HTTP, parse, f"{help} Built-in front only.", default), is_built_in=True)


def graph_setting(name: str, declared: GraphSetting) -> Setting:
    """The row of a switch or a whole number that ShardConfig declares in full."""
    is_switch = isinstance(declared.default, bool)
    parse = values.boolean if is_switch else values.integer(min(1, declared.default), declared.most)
    help = f"{declared.help}." if is_switch else f"{declared.help}, up to {declared.most}."
    default = ("on" if declared.default else "off") if is_switch else declared.default
    variable = declared.variable or f"NEURON_SHARD_{name.upper()}"
    return setting(name, Group.SHAPE, parse, help, f"from the artifact, or {default}", variable=variable)


def variable_only(
    variables: str, group: Group, help: str, parse: values.Parser = values.text, default: str = ""
) -> Setting:
    names = tuple(variables.split())
    return Setting(names[0].lower(), group, help, parse, variables=names, default=default)


def of_tei(variable: str, chosen: str, fix: str) -> Setting:
    """A variable of Text Embeddings Inference. Its name is so plain that other tasks only remark on it."""
    help = f"An embedding model's own files decide its {chosen}."
    return replace(variable_only(variable, Group.REFUSED, help), fix=fix, changes_vectors=True)


def show(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    if isinstance(value, float):
        return f"{value:.15g}"
    return str(value).lower() if isinstance(value, bool) else str(value)
