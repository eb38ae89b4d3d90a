"""`python -m launcher.settings.reference` prints the tables that end docs/settings.md."""

from launcher.settings.setting import Group, Setting
from launcher.settings.table import TABLE


def reference() -> str:
    return "\n".join(_section(group) for group in Group)


def _section(group: Group) -> str:
    last = {Group.NOTED: ["Why"], Group.REFUSED: ["Why", "Fix"]}.get(group, ["Default", "Meaning"])
    header = ["Flag", "Variable", *last]
    rows = [header, ["---"] * len(header), *(_cells(row) for row in TABLE if row.group is group)]
    return f"### {group.value}\n\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in rows)


def _cells(row: Setting) -> list[str]:
    variables = ", else ".join(filter(None, [_code(row.variables), *(f"`{name}`" for name in row.fallbacks)]))
    names = [_code(row.flags + row.negations), variables]
    if row.group is Group.NOTED:
        return [*names, row.help]
    if row.group is Group.REFUSED:
        return [*names, row.help + "".join(f" `{value}` is accepted." for value in row.harmless), row.fix]
    return [*names, row.default, row.help]


def _code(names: tuple[str, ...]) -> str:
    return ", ".join(f"`{name}`" for name in names)


if __name__ == "__main__":
    print(reference(), end="")
