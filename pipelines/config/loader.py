"""Reading a recipe from YAML, with `extends` and `KEY=VALUE` overrides."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from infra.storage.paths import reject_credentials
from pipelines.config.recipe import Recipe
from pipelines.config.yaml_parser import MAX_DEPTH, MAX_TOTAL_LENGTH, RecipeLoader
from prospect.errors import InputError, format_bullets, suggest_name
from prospect.files import read_text
from prospect.settings import flatten_mapping, merge_mappings

RECIPES_DIRECTORY = Path(__file__).parents[1] / "recipes"
PACKAGED_RECIPES = {
    name: RECIPES_DIRECTORY / f"{name}.yaml"
    for name in ("demo", "frontier", "paper-mp3d", "paper", "smoke-7b", "smoke", "smol")
}

Fields = dict[str, Any]


def load_recipe(source: str, overrides: Iterable[str] = ()) -> Recipe:
    """Return the recipe `source`, a packaged name or a YAML path, with the `KEY=VALUE` `overrides` applied.

    Raises `InputError` if the result is invalid.
    """
    return validate_recipe(apply_overrides(read_fields(source), overrides), source)


def read_fields(source: str, extended_by: tuple[Path, ...] = ()) -> Fields:
    """Return the fields of the recipe `source`, merged over those of the recipe that it `extends`.

    `extended_by` lists the files that are being read and that extend `source`, directly or indirectly.
    """
    base_directory = extended_by[-1].parent if extended_by else Path()
    try:
        path = PACKAGED_RECIPES.get(source) or (base_directory / Path(source).expanduser()).resolve()
        is_file = path.is_file()
    except (OSError, RuntimeError) as error:  # RuntimeError: an unknown ~USER, or a symlink loop.
        raise InputError(f"The recipe {source[:500]} cannot be read: {str(error)[:200]}") from None
    if not is_file:
        raise InputError(
            f"{source} is neither a file nor a packaged recipe. {suggest_name(source, PACKAGED_RECIPES)}"
        )
    if path in extended_by:
        raise InputError(f"{path} extends itself. Remove one `extends`.")
    fields = parse_yaml(read_text(path), path)
    if not isinstance(fields, dict):
        raise InputError(f"{path} is not a recipe, which is a YAML mapping with `stages`.")
    base = fields.pop("extends", None)
    if base is None:
        return merge_mappings({}, fields)
    if not isinstance(base, str):
        raise InputError(f"`extends` in {path} must be one packaged recipe's name or one file's path.")
    return _apply_changes(read_fields(base, (*extended_by, path)), [fields], str(path))


def apply_overrides(fields: Fields, overrides: Iterable[str]) -> Fields:
    """Return `fields` with each `KEY=VALUE` of `overrides` applied in order."""
    return _apply_changes(fields, map(_parse_override, overrides), "the overrides")


def check_overrides_kept(recipe: Recipe, variant_recipe: Recipe, overrides: Iterable[str]) -> None:
    """Raises `InputError` if `variant_recipe` has replaced a value that `overrides` set in `recipe`."""
    values = dict(flatten_mapping(recipe.model_dump(mode="json")))
    variant_values = dict(flatten_mapping(variant_recipe.model_dump(mode="json")))
    for text in overrides:
        for key, _ in flatten_mapping(_parse_override(text)):
            if key in values and variant_values.get(key, values[key]) != values[key]:
                raise InputError(
                    f"The override of {key} has no effect, because --variant sets it to "
                    f"{variant_values[key]!r}. Remove it, or move it to the recipe's `variants`."
                )


def _parse_override(text: str) -> Fields:
    dotted_key, separator, literal = text.partition("=")
    if not separator:
        raise InputError(f"{text!r} is not an override. Write KEY=VALUE, as in seed=1.")
    if not literal.partition("#")[0].strip():
        raise InputError(
            f"{text!r} has no value. Give one, or write {dotted_key}=null to remove the setting."
        )
    if dotted_key.count(".") > MAX_DEPTH:
        raise InputError(f"{text[:200]} is nested over {MAX_DEPTH} levels deep.")
    value = parse_yaml(literal, text)
    for key in reversed(dotted_key.split(".")):
        value = {key: value}
    return value


def _apply_changes(base: Fields, changes: Iterable[Fields], origin: str) -> Fields:
    """Merges each of `changes` into `base`, and rejects those that would have no effect."""
    fields = base
    for change in changes:
        _check_removals(fields, change, origin)
        fields = merge_mappings(fields, change)
    _check_epochs(dict(flatten_mapping(base)), dict(flatten_mapping(fields)), origin)
    return fields


def _check_removals(fields: Fields, change: Fields, origin: str, prefix: str = "") -> None:
    """Validation never sees a removed key, so a misspelled one is rejected here."""
    for key, value in change.items():
        if isinstance(value, dict):
            nested = fields.get(key)
            _check_removals(nested if isinstance(nested, dict) else {}, value, origin, f"{prefix}{key}.")
        elif value is None and key not in fields and key not in _list_setting_names():
            advice = suggest_name(str(key), map(str, fields)) if fields else "Remove it."
            raise InputError(f"{prefix}{key} is null in {origin}, but the recipe has no such key. {advice}")


@functools.cache
def _list_setting_names() -> set[str]:
    schema = Recipe.model_json_schema()
    return {name for node in (schema, *schema["$defs"].values()) for name in node.get("properties", ())}


def _check_epochs(base_values: Fields, merged_values: Fields, origin: str) -> None:
    """`steps` takes precedence over `epochs`, so an inherited `steps` would hide a new `epochs`."""
    for key in merged_values:
        steps_key = f"{key.removesuffix('epochs')}steps"
        is_changed = key.endswith(".epochs") and merged_values[key] != base_values.get(key)
        if (
            is_changed
            and steps_key in merged_values
            and merged_values[steps_key] == base_values.get(steps_key)
        ):
            raise InputError(
                f"{key} in {origin} has no effect, because the stage inherits "
                f"steps={merged_values[steps_key]}. Set `steps` to null too."
            )


def validate_recipe(fields: Fields, source: str) -> Recipe:
    """Return `fields` as a `Recipe`, or raise an `InputError` that names `source` and each invalid field."""
    reject_credentials(str(fields))
    try:
        return Recipe.model_validate(fields)
    except ValidationError as error:
        problems = map(_format_validation_error, error.errors())
        raise InputError(f"The recipe {source} is not valid:{format_bullets(problems)}") from None


def _format_validation_error(error: ErrorDetails) -> str:
    keys = [str(key) for key in error["loc"]]
    # Under `stages`, pydantic inserts the stage's kind after its name.
    dotted_key = ".".join(keys[:2] + keys[3:] if keys[:1] == ["stages"] else keys)
    if error["type"] == "extra_forbidden":
        return f"{dotted_key} is not a setting. {suggest_name(keys[-1], _list_fields_at(keys[:-1]))}"
    if error["type"] == "union_tag_not_found":
        return f"{dotted_key} has no `kind`. To change an existing stage, check its name."
    return f"{dotted_key}: {error['msg']}" if dotted_key else error["msg"].removeprefix("Value error, ")


def _list_fields_at(keys: list[str]) -> list[str]:
    """Return the names of the settings under the pydantic error location `keys`."""
    schema = Recipe.model_json_schema()
    node = schema
    for key in keys:
        if "discriminator" in node:
            node = {"$ref": node["discriminator"]["mapping"][key]}
        elif "properties" in node:
            node = node["properties"][key]
        else:
            node = next(iter(node["patternProperties"].values()))
        node = node.get("anyOf", [node])[0]
        if "$ref" in node:
            node = schema["$defs"][node["$ref"].rpartition("/")[2]]
    return list(node["properties"])


def parse_yaml(text: str, origin: object) -> Any:
    """Return the value of the YAML `text`. Error messages name `origin`, a file or an override."""
    origin = str(origin)[:500]
    if len(text) > MAX_TOTAL_LENGTH:
        raise InputError(f"{origin} has over {MAX_TOTAL_LENGTH:,} characters, the limit for a recipe.")
    try:
        return yaml.load(text, RecipeLoader)
    except RecursionError:
        raise InputError(f"{origin} is nested over {MAX_DEPTH} levels deep.") from None
    except (yaml.YAMLError, ValueError) as error:  # ValueError: an escape beyond the last code point.
        reason = re.sub(r'\s+in "<unicode string>",', " at", str(error))
        raise InputError(f"{origin} is not valid YAML: {reason}") from None
