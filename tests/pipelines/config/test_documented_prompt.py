"""The recipe in docs/paper.md section 3 gives the token layout of StreamVLN's evaluation.

The wording is this project's. The reference tokenizes whole ChatML messages, as a chat template does.
"""

import re
from pathlib import Path

import pytest
import yaml
from tokenizers import Tokenizer

from model.tokens.prompt_builder import PlaceholderToken, PromptBuilder
from pipelines.config.recipe import Recipe
from pipelines.core.context import RunContext
from pipelines.core.episode_datasets import EpisodeDataset
from tests.model.released import write_tokenizer
from tests.model.tiny import generate_chunks
from tests.pipelines.miniature_data import write_json
from tests.support import DATA, load_json

WORDING = {
    "TASK": "Drive the robot as follows",
    "ACTIONS": "Reply with arrows or STOP.",
    "HISTORY": "Past camera frames",
    "LEAD-IN": "the camera shows",
}
REPLY_HEADER = "<|im_start|>assistant\n"
TURN_COUNT = 18


def load_documented_recipe(data_root):
    page = (Path(__file__).parents[3] / "docs/paper.md").read_text()
    (block,) = (block for block in re.findall(r"```yaml\n(.*?)```", page, re.S) if "kind: export" in block)
    fields = yaml.safe_load(re.sub("|".join(WORDING), lambda match: WORDING[match[0]], block))
    return Recipe(**fields | {"data_root": str(data_root)})


def format_message(role, content):
    return f"<|im_start|>{role}\n{content}<|im_end|>\n"


def format_turn(instruction, turn, previous_reply):
    """The text that the model reads in `turn` before its first action."""
    content = f"{WORDING['LEAD-IN']} <frame>."
    if turn % 8:
        prefix = f"{previous_reply}<|im_end|>"
    else:
        prefix = format_message("system", "You are a helpful assistant.")
        memory = [f"{WORDING['HISTORY']} <memory>."] if turn else []
        content = " ".join([WORDING["TASK"], instruction, WORDING["ACTIONS"], *memory, content])
    return prefix + format_message("user", content) + format_message("assistant", "") + REPLY_HEADER


def encode_with_placeholders(tokenizer, text):
    placeholders = {
        "<frame>": [PlaceholderToken.FRAME] * 196,
        "<memory>": [PlaceholderToken.MEMORY] * 8 * 196,
    }
    pieces = re.split("(<frame>|<memory>|[↑←→])", text)
    return [token for piece in pieces for token in placeholders.get(piece) or tokenizer.encode(piece).ids]


@pytest.mark.parametrize(
    "instruction",
    ["Turn left and stop at the red sofa. ", "Walk past the table\r\n. Wait there.  ", "Go up the hall"],
)
def test_documented_recipe_gives_the_reference_tokens_in_every_turn(tmp_path, instruction):
    recipe = load_documented_recipe(tmp_path)
    record = load_json(DATA / "habitat/episodes.json.gz")["episodes"][0]
    episodes = [record | {"instruction": {"instruction_text": instruction}}]
    write_json(tmp_path / recipe.data["r2r_val"].episodes, {"episodes": episodes})
    (task,) = EpisodeDataset.from_name(RunContext(recipe, tmp_path), "r2r_val", scenes=False).tasks
    write_tokenizer(tmp_path, slow=False)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    prompt_builder = PromptBuilder(recipe.model, tokenizer)

    for turn, executed in enumerate(generate_chunks(TURN_COUNT)):
        reply = "".join(recipe.model.prompt.actions[action] for action in executed)
        expected = encode_with_placeholders(tokenizer, format_turn(instruction, turn, reply))
        tree = prompt_builder.build_turn_input(task.episode.instruction, turn, 0, executed)
        assert tree.tokens[: tree.tip + 1] == expected, f"turn {turn}"
