"""Renders a published checkpoint's README.md."""

import re
from collections.abc import Sequence

import yaml

from model.card import Card
from pipelines.publish.components import Component, find_hub_backbone
from prospect import __version__

MODEL_CARD_FILE = "README.md"
TEMPLATE = """\
---
{header}---

# {title}

A vision-language navigation agent, published with PROSPECT {version}. It follows a written instruction from
one RGB camera.

```python
from pipelines.api import load_agent

agent = load_agent("{reference}")
```

## Licences

Using or sharing this checkpoint may be subject to all the terms below. **Unknown** does not mean
unrestricted. The table does not cover the data on which the backbone and the spatial encoder were pretrained.

| Kind | Name | Description | Licence |
|---|---|---|---|
{rows}

## Robot

The agent was trained for this robot.

| Property | Value |
|---|---|
| Camera | {robot.camera.width} x {robot.camera.height} pixels, {robot.camera.elevation:g} m above the floor |
| Horizontal field of view | {robot.camera.hfov:g} degrees |
| Forward step | {robot.step:g} m |
| Turn | {robot.turn:g} degrees |
| Body | {robot.height:g} m high, {robot.radius:g} m in radius |
"""


def render_model_card(title: str, reference: str, card: Card, components: Sequence[Component]) -> str:
    """Return the Markdown model card of the checkpoint that has `card` and is published as `reference`."""
    header = {
        "license": "other",
        "license_name": "see-model-card",
        "pipeline_tag": "robotics",
        "tags": ["prospect", "vision-language-navigation"],
    }
    if backbone := find_hub_backbone(card.model.backbone):
        header["base_model"] = backbone.repository
    return TEMPLATE.format(
        header=yaml.safe_dump(header, sort_keys=False),
        title=_escape_markdown(title),
        version=__version__,
        reference=reference,
        rows="\n".join(map(_format_row, components)),
        robot=card.embodiment,
    )


def _format_row(component: Component) -> str:
    cells = map(_escape_markdown, [component.kind.capitalize(), component.name, component.description])
    licence = _escape_markdown(component.licence) if component.licence else "**Unknown**"
    return f"| {' | '.join(cells)} | {licence} |"


def _escape_markdown(text: str) -> str:
    """Return `text` on one line, with Markdown and HTML syntax escaped and control characters removed."""
    printable_text = "".join(filter(str.isprintable, " ".join(text.split())))
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", printable_text)
