"""Generates the settings reference: `python -m pipelines.reference > docs/settings.md`"""

import json
from collections.abc import Iterator
from typing import Any

from pipelines.config.recipe import Recipe
from prospect.protocol import Limits

Schema = dict[str, Any]

INTRODUCTION = """# Settings

A recipe is a [Recipe](#recipe), and `prospect serve` takes each of the [Limits](#limits) as an option.
`python -m pipelines.reference` writes this page from the code.
"""
TYPE_NAMES = {"string": "text", "boolean": "true or false"}
BOUND_SYMBOLS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def render_reference() -> str:
    """Return the Markdown page that describes every recipe setting and server limit."""
    recipe = Recipe.model_json_schema()
    definitions = [schema for schema in recipe["$defs"].values() if "properties" in schema]
    models = [recipe, *definitions, Limits.model_json_schema()]
    sections = ["\n".join(_render_section(model)) + "\n" for model in models]
    return "\n".join([INTRODUCTION, *sections])


def _render_section(model: Schema) -> Iterator[str]:
    yield f"## {model['title']}\n"
    if "description" in model:
        yield f"{_format_description(model)}\n"
    yield "| Setting | Type | Default | Description |\n|---|---|---|---|"
    for name, field in model["properties"].items():
        default = "required" if name in model.get("required", []) else _format_default(field)
        yield f"| `{name}` | {_format_type(field)} | {default} | {_format_description(field)} |"


def _format_default(field: Schema) -> str:
    if "default" not in field or "$ref" in field:
        return ""
    text = json.dumps(field["default"], ensure_ascii=False).replace("|", r"\|")
    return f"`{text}`"


def _format_type(field: Schema) -> str:
    if "$ref" in field:
        name = field["$ref"].rpartition("/")[2]
        return "any value" if name == "JsonValue" else f"[{name}](#{name.lower()})"
    if options := field.get("anyOf") or field.get("oneOf"):
        return ", ".join(map(_format_type, options))
    if "const" in field or "enum" in field:
        return ", ".join(f"`{value}`" for value in field.get("enum") or [field["const"]])
    if field["type"] == "array":
        return f"list of {_format_type(field.get('items') or field['prefixItems'][0])}"
    if field["type"] == "object":
        if not (field.get("patternProperties") or isinstance(field.get("additionalProperties"), dict)):
            return "mapping"
        (value_schema,) = field.get("patternProperties", {}).values() or [field["additionalProperties"]]
        return f"mapping from name to {_format_type(value_schema)}"
    bounds = (f"{sign} {field[key]:g}" for key, sign in BOUND_SYMBOLS.items() if key in field)
    return " ".join([TYPE_NAMES.get(field["type"]) or field["type"], *bounds])


def _format_description(schema: Schema) -> str:
    return " ".join(schema.get("description", "").split())


if __name__ == "__main__":
    print(render_reference(), end="")
