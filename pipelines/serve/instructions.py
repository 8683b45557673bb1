"""Checks on the instruction of a request: its size, its sources and its encoding in a URL."""

import re
from urllib.parse import unquote_plus

from fastapi import HTTPException

from prospect.protocol import Limits, validate_instruction

PREFIX = "instruction="
QUOTE = '"'
ENCODING_ADVICE = (
    'Write it as ?instruction="TEXT" with # & + % as %23 %26 %2B %25, or start the server with --instruction.'
)


def check_instruction_size(instruction: str, limits: Limits) -> None:
    """Raise `HTTPException` (413) if `instruction` exceeds `limits.max_instruction_bytes`."""
    byte_count = len(instruction.encode())
    max_bytes = limits.max_instruction_bytes
    if byte_count > max_bytes:
        raise HTTPException(413, f"The instruction is {byte_count:,} bytes, and the limit is {max_bytes:,}.")


def resolve_instruction(text_by_source: dict[str, str | None]) -> str:
    """Return the instruction on which all sources that give one agree, or raise `HTTPException`."""
    try:
        instructions = {
            source: validate_instruction(text) for source, text in text_by_source.items() if text is not None
        }
    except ValueError as error:
        raise HTTPException(422, str(error)) from None
    if not instructions:
        raise HTTPException(
            422, 'No instruction is given. Start the server with --instruction, or add ?instruction="TEXT".'
        )
    instruction, *alternatives = set(instructions.values())
    if alternatives:
        raise HTTPException(409, f"The instructions in {' and '.join(instructions)} differ. Give only one.")
    return instruction


def parse_url_instruction(query: str, limits: Limits) -> str | None:
    """Return the instruction in the undecoded `query` without enclosing quotes, or None if `query` is empty.

    Raises `HTTPException` if it is too long, or if the URL may have truncated or altered it.
    An HTTP client drops an unescaped `#` and all that follows it, so the server sees only a prefix.
    A missing closing quote reveals that. Without quotes, only trailing whitespace does.
    """
    if not query:
        return None
    if not query.startswith(PREFIX):
        raise HTTPException(422, f"The only query parameter is `instruction`. {ENCODING_ADVICE}")
    encoded_text = query.removeprefix(PREFIX)
    if "&" in encoded_text:
        raise _build_error("is truncated by an unescaped &")
    if "+" in encoded_text and "%20" in encoded_text:  # An encoder writes all spaces in one of these forms.
        raise _build_error("has an unescaped +, which would become a space")
    try:
        text = unquote_plus(encoded_text, errors="strict")
    except UnicodeDecodeError:
        raise _build_error("has an unescaped %, or is not UTF-8") from None
    if re.search("%(20|23|25|26|2B)", text):  # After one invalid escape, urllib3 encodes every % again.
        raise _build_error("is percent-encoded twice, or has an unescaped %")
    if text.startswith(QUOTE):
        if not text.endswith(QUOTE) or text.count(QUOTE) % 2:
            raise _build_error("has no closing quote, so an unescaped # may have truncated it")
        text = text[1:-1]
    check_instruction_size(text, limits)
    if text.strip() and text[-1].isspace():
        raise _build_error("ends in whitespace, so an unescaped # may have truncated it")
    return text


def _build_error(cause: str) -> HTTPException:
    return HTTPException(422, f"The instruction in the URL {cause}. {ENCODING_ADVICE}")
