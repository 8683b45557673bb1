"""Validation of instruction text, for datasets and robots alike."""

import unicodedata

MAX_INSTRUCTION_LENGTH = 10_000
"""Limit in characters. Attention memory grows with the square of the length."""
_BLANK_GLYPHS = frozenset("\u115f\u1160\u2800\u3164\uffa0")
"""Hangul fillers and the blank Braille pattern, which Unicode classifies as letters or symbols."""


def has_visible_text(text: str) -> bool:
    """Return whether `text` has a letter, a digit, a punctuation mark or a symbol."""
    return any(unicodedata.category(char)[0] in "LNPS" and char not in _BLANK_GLYPHS for char in text)


def find_encoding_problem(text: str) -> str | None:
    """Return why `text` cannot be encoded as UTF-8, as a phrase that follows its name, or None if it can."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        code_point = ord(text[error.start])
        return (
            f"has the unpaired surrogate U+{code_point:04X} at index {error.start}, and must be valid Unicode"
        )
    return None


def find_instruction_problem(text: str) -> str | None:
    """Return why `text` is invalid, as a phrase that follows "the instruction", or None if it is valid."""
    if len(text) > MAX_INSTRUCTION_LENGTH:
        return f"has {len(text):,} characters, and the limit is {MAX_INSTRUCTION_LENGTH:,}"
    if not has_visible_text(text):
        return "is empty, and must have at least 1 visible character"
    return find_encoding_problem(text)
