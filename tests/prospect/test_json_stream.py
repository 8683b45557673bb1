"""Streaming a JSON file gives the same result as parsing it at once, for any block boundaries."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from prospect import json_stream
from prospect.errors import InputError
from prospect.files import read_json, read_json_lines
from prospect.json_stream import stream_field, stream_list, stream_mapping

deterministic = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
texts = st.text('a,:]}"\\é😀 ', max_size=5)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
mappings = st.dictionaries(texts, values, max_size=3)


@deterministic
@given(mappings, st.lists(values), mappings, st.sampled_from([None, 0, 3]), st.integers(1, 40))
def test_stream_any_values_and_block_length_match_json_loads(
    tmp_path, monkeypatch, before, rows, after, indent, block_length
):
    monkeypatch.setattr(json_stream, "BLOCK_LENGTH", block_length)
    path = tmp_path / "a.json"
    content = before | {"rows": rows} | after
    path.write_text(json.dumps(content, indent=indent, ensure_ascii=False), encoding="utf-8")
    assert repr(list(stream_field(path, "rows", object))) == repr(rows)  # NaN is not equal to itself.
    assert repr(dict(stream_mapping(path, object))) == repr(content)
    path.write_text(json.dumps(rows, indent=indent))
    assert repr(list(stream_list(path, object))) == repr(rows)


def get_result_or_error(read):
    try:
        return read()
    except InputError as error:
        return str(error)


@pytest.mark.parametrize("block_length", [1, 7, 99])
@pytest.mark.integration
def test_stream_mapping_single_character_edit_matches_read_json(tmp_path, monkeypatch, block_length):
    monkeypatch.setattr(json_stream, "BLOCK_LENGTH", block_length)
    path = tmp_path / "a.json"
    valid_text = '{"a": [1.5e3, 20], "aa": []} '
    for index in range(len(valid_text)):
        for insertion in ["", *'{}[],:"1a']:
            for text in (
                valid_text[:index] + insertion + valid_text[index + 1 :],
                valid_text[:index] + insertion + valid_text[index:],
                valid_text[:index] + insertion,
            ):
                path.write_text(text)
                expected = get_result_or_error(lambda: read_json(path, dict[str, list[float]]))
                assert get_result_or_error(lambda: dict(stream_mapping(path, list[float]))) == expected, text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{}", "rows: Field required"),
        ('{"rows": {}}', "rows: Input should be a valid list"),
        ('{"rows": [1, "x"]}', "rows.1: Input should be a valid integer"),
        ('{"rows": [1], "rows": [2]}', "the key 'rows' is given twice"),
        ('{"rows": [1]} {', "is not valid JSON"),
    ],
)
def test_stream_field_invalid_list_names_cause(tmp_path, text, cause):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        list(stream_field(tmp_path / "a.json", "rows", int))


def test_read_json_lines_spanning_blocks_keep_line_numbers(tmp_path):
    texts = ["a", "b" * 10**6, "c\u2028", "d" * 10**5] * 2
    content = "\r\n\r\n".join(json.dumps(text, ensure_ascii=False) for text in [*texts, 7])
    (tmp_path / "a.jsonl").write_bytes(content.encode())
    lines = read_json_lines(tmp_path / "a.jsonl", str)
    assert [next(lines) for _ in texts] == texts
    with pytest.raises(InputError, match="Line 17 of"):
        next(lines)
