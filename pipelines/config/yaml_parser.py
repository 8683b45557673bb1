"""The subset of YAML that recipes use. It excludes what PyYAML would misread or expand without limit."""

import re
from typing import Any

import yaml

MAX_NODE_COUNT = 100_000
MAX_DEPTH = 50
MAX_SCALAR_LENGTH = 20_000
MAX_TOTAL_LENGTH = 1_000_000
"""Characters in a file, and in all its scalars once aliases are expanded."""

TAG_PREFIX = "tag:yaml.org,2002:"
ALLOWED_TAGS = {TAG_PREFIX + name for name in ("null", "bool", "int", "float", "str", "seq", "map", "merge")}
NON_DECIMAL_NUMBER = re.compile(r"[-+]?0[0-9_]+|.*:.*")
"""YAML 1.1 reads `010` in base 8 and `1:30` in base 60."""
INVALID_CHARACTER = re.compile(r"[\0\ud800-\udfff]")


class RecipeLoader(yaml.SafeLoader):
    """Validates the node graph before it constructs any value. An unquoted date is a string."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        return tag if tag in ALLOWED_TAGS else f"{TAG_PREFIX}str"

    def construct_document(self, node: yaml.Node) -> Any:
        _validate_graph(node)
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, OverflowError):  # PyYAML does not wrap conversion errors.
            raise _build_error(node, f"the value is not a valid {_get_tag_name(node)}") from None


def _validate_graph(root: yaml.Node) -> None:
    """Visits a node once for each alias of it, so the limits apply to the expanded document."""
    pending = [(root, 0, "the document")]
    node_count = 1
    total_length = 0
    while pending:
        node, depth, key = pending.pop()
        if depth > MAX_DEPTH:
            raise RecursionError
        if node.tag not in ALLOWED_TAGS:
            raise _build_error(node, f"{key} has the unsupported tag {_get_tag_name(node)}")
        if isinstance(node, yaml.ScalarNode):
            _validate_scalar(node, key)
            total_length += len(node.value)
        else:
            children = _list_children(node, key)
            pending += ((child, depth + 1, child_key) for child, child_key in reversed(children))
            node_count += len(children)
        if node_count > MAX_NODE_COUNT:
            raise yaml.YAMLError(f"it expands to over {MAX_NODE_COUNT:,} values")
        if total_length > MAX_TOTAL_LENGTH:
            raise yaml.YAMLError(f"it expands to over {MAX_TOTAL_LENGTH:,} characters, at {key}")


def _list_children(node: yaml.Node, key: str) -> list[tuple[yaml.Node, str]]:
    """Each child of a sequence or a mapping, with the description that error messages use for it."""
    if isinstance(node, yaml.SequenceNode):
        return [(child, f"an item of {key}") for child in node.value]
    children = []
    names = set()
    for key_node, value_node in node.value:
        if not isinstance(key_node, yaml.ScalarNode):
            raise _build_error(key_node, f"a key of {key} is a list or a mapping")
        name = repr(key_node.value[:80])
        if key_node.value in names:
            raise _build_error(key_node, f"{name} is given twice")
        names.add(key_node.value)
        children += [(key_node, f"a key of {key}"), (value_node, name)]
    return children


def _validate_scalar(node: yaml.ScalarNode, key: str) -> None:
    tag_name = _get_tag_name(node)
    if tag_name == "null" and not node.value:
        raise _build_error(node, f"{key} has no value (give one, or write `null` to remove the setting)")
    if len(node.value) > MAX_SCALAR_LENGTH:
        raise _build_error(node, f"{key} has over {MAX_SCALAR_LENGTH:,} characters")
    if tag_name in ("int", "float") and NON_DECIMAL_NUMBER.fullmatch(node.value):
        raise _build_error(node, f"{key} would be read in base 8 or 60 (write a plain decimal, or quote it)")
    if INVALID_CHARACTER.search(node.value):
        raise _build_error(node, f"{key} contains a NUL character or an unpaired surrogate")


def _get_tag_name(node: yaml.Node) -> str:
    return node.tag.removeprefix(TAG_PREFIX)


def _build_error(node: yaml.Node, problem: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
