"""Generates docs/api.md from the docstrings of the public names: python docs/generate_api.py"""

from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]
OUTPUT_PATH = ROOT / "docs" / "api.md"
MAX_SIGNATURE_WIDTH = 100
HEADER = """# API reference

Generated from the docstrings by `python docs/generate_api.py`.
[Settings](settings.md) lists the values of `**settings`."""

# The names to document in each module. None selects the module's `__all__`.
NAMES = {
    "seqrec": None,
    "seqrec.data.reading": "read_titles",
    "seqrec.kernels": None,
    "seqrec.models": "SequenceModel SASRec BERT4Rec CaDiRec HSTU setting Batch Block Stream Task Term LogProfile "
    "Footprint",
}
# The public members of the classes that also have internal ones. Other classes show every documented member.
MEMBERS = {
    "Interactions": "from_histories histories",
    "SequenceModel": "defaults paper event_fields footprint add_layers encode embed user_vectors draw task losses "
    "item_loss forward batch table",
    "Batch": "gather token_bounds places field pad unpad",
    "Block": "forward",
    "Stream": "total",
} | dict.fromkeys(["SASRec", "BERT4Rec", "CaDiRec", "HSTU"], "")


def format_parameters(parameters: griffe.Parameters) -> Iterator[str]:
    kinds = griffe.ParameterKind
    has_star = False
    for parameter in parameters:
        if parameter.name in ("self", "cls") or parameter.name.startswith("_"):
            continue
        if parameter.kind is kinds.keyword_only and not has_star:
            yield "*"
        has_star |= parameter.kind in (kinds.keyword_only, kinds.var_positional)
        prefix = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind, "")
        annotation = f": {parameter.annotation}" if parameter.annotation else ""
        default = f" = {parameter.default}" if parameter.default is not None and not prefix else ""
        yield f"{prefix}{parameter.name}{annotation}{default}"


def format_signature(definition: griffe.Object) -> str:
    if definition.is_attribute:
        annotation = f": {definition.annotation}" if definition.annotation else ""
        value = f" = {definition.value}" if definition.value else ""
        return f"{definition.name}{annotation}{value}"
    if definition.is_class:
        if "__init__" not in definition.members:
            return f"class {definition.name}({', '.join(map(str, definition.bases))})"
        prefix = ""
        suffix = ""
    else:
        prefix = "@classmethod\n" if "classmethod" in definition.labels else ""
        suffix = f" -> {definition.returns}" if definition.returns else ""
    parameters = list(format_parameters(definition.parameters))
    signature = f"{definition.name}({', '.join(parameters)}){suffix}"
    if len(signature) > MAX_SIGNATURE_WIDTH:
        lines = "".join(f"    {parameter},\n" for parameter in parameters)
        signature = f"{definition.name}(\n{lines}){suffix}"
    return prefix + signature


def format_section(section: griffe.DocstringSection) -> str:
    kind = section.kind.value
    if kind == "text":
        return section.value
    if kind == "admonition":
        return f"**{section.title}**\n\n{section.value.contents}"
    entries = []
    for entry in section.value:
        # griffe parses several exception types as one tuple.
        label = str(entry.annotation).strip("()").replace(", ", "`, `") if kind == "raises" else entry.name
        description = " ".join(entry.description.split())
        entries.append(f"- `{label}`: {description}" if label else f"- {description}")
    return f"**{kind.capitalize()}**\n\n" + "\n".join(entries)


def format_docstring(docstring: griffe.Docstring) -> Iterator[str]:
    # griffe reads the text before a colon in a Returns section as a type. It keeps a section with another title whole.
    text = docstring.value.replace("\nReturns:\n", "\nReturn value:\n")
    sections = griffe.Docstring(text, parent=docstring.parent).parse("google", warnings=False)
    yield from map(format_section, sections)


def format_definition(definition: griffe.Object, title: str, level: int) -> Iterator[str]:
    yield f"{'#' * level} `{title}`"
    yield f"```python\n{format_signature(definition)}\n```"
    if definition.docstring:
        yield from format_docstring(definition.docstring)
    if definition.is_class:
        documented = [name for name, member in definition.members.items() if member.docstring and name[0] != "_"]
        for name in MEMBERS[title].split() if title in MEMBERS else documented:
            yield from format_definition(definition[name], f"{title}.{name}", level + 1)


def generate_page() -> str:
    package = griffe.load("seqrec", search_paths=[ROOT], allow_inspection=False, resolve_aliases=True)
    index = ["| module | names |", "|---|---|"]
    blocks = []
    for module_name, selection in NAMES.items():
        module = package.modules_collection[module_name]
        names = selection.split() if selection else list(map(str, module.exports))
        links = ", ".join(f"[`{name}`](#{name.lower()})" for name in names)
        index.append(f"| `{module_name}` | {links} |")
        blocks.append(f"## Module `{module_name}`")
        for name in names:
            blocks += format_definition(module[name], name, 3)
    return "\n\n".join([HEADER, "\n".join(index), *blocks]) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_page(), encoding="utf-8")
