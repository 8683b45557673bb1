"""Samples of the paper's model, which need no weights."""

import random
from dataclasses import dataclass

from model.activations import BatchShape
from model.config import ModelConfig
from model.loading.initialization import init_prompt_builder
from model.tokens.prompt_builder import TokenizedSample

CONFIG = ModelConfig(backbone={"weights": "random"}, spatial={"weights": "random"})
PROMPT_BUILDER = init_prompt_builder(CONFIG, ["go"])


@dataclass(frozen=True, eq=False)
class Item:
    sample: TokenizedSample
    turns: range

    @property
    def frame_count(self):
        return len(self.turns) + len(CONFIG.select_keyframes(self.turns.start))


def build_window(first_turn, turn_count, prompt_builder=PROMPT_BUILDER):
    turns = range(first_turn, first_turn + turn_count)
    chunks = [(1, 1, 2, 1)] * turns.stop
    return Item(prompt_builder.build_window_sample("go " * 30, turns, chunks, chunks), turns)


def build_conversation(frame_count, answer_length):
    """`answer_length` is in tokens."""
    exchange = {"frames": frame_count, "question": "go", "answer": "go " * answer_length}
    return Item(PROMPT_BUILDER.build_vqa_sample([exchange]), range(frame_count))


def compute_shape(rows):
    items = [item for row in rows for item in row]
    return BatchShape(
        len(rows) * max(sum(len(item.sample.tree) for item in row) for row in rows),
        sum(item.frame_count for item in items),
        sum(item.sample.turns or 1 for item in items),
        sum(len(item.sample.targets) for item in items),
    )


def sample_global_batch(seed, conversation_count=0, prompt_builder=PROMPT_BUILDER, sample_count=128):
    """Windows of episodes of 7 to 22 turns, as in R2R. Two conversations in three are clips."""
    rng = random.Random(seed)
    items = [
        build_conversation(32, rng.randint(2, 400))
        if index % 3
        else build_conversation(4, rng.randint(100, 800))
        for index in range(conversation_count)
    ]
    while len(items) < sample_count:
        windows = CONFIG.split_windows(rng.randint(7, 22))
        items += [build_window(turns.start, len(turns), prompt_builder) for turns in windows]
    return items[:sample_count]
