"""A word-level tokenizer, for a language model that starts from random weights."""

import collections
import re
from collections.abc import Iterable

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from model.config import Prompt

UNKNOWN_TOKEN = "<|unknown|>"


def train_tokenizer(prompt: Prompt, instructions: Iterable[str], vocabulary_size: int) -> Tokenizer:
    """Return a tokenizer of at most `vocabulary_size` tokens.

    They are the actions and `<|control|>` tokens of `prompt`, then the most frequent words of `prompt` and
    `instructions`.
    """
    templates = [prompt.opening, prompt.memory, prompt.observation, prompt.closing, prompt.question]
    template = " ".join([*templates, prompt.first_observation or "", prompt.keyframe.replace("{frame}", "")])
    control_tokens = list(
        dict.fromkeys([UNKNOWN_TOKEN, *prompt.actions, *re.findall(r"<\|\w+\|>", template)])
    )
    splitter = pre_tokenizers.Whitespace()
    counts = collections.Counter(
        word for text in {template, *instructions} for word, _ in splitter.pre_tokenize_str(text.lower())
    )
    words = sorted(counts.keys() - control_tokens, key=lambda word: (-counts[word], word))
    vocabulary = {token: index for index, token in enumerate([*control_tokens, *words][:vocabulary_size])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=UNKNOWN_TOKEN))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = splitter
    tokenizer.add_special_tokens(control_tokens)
    return tokenizer
