"""Loads and runs a recipe, for the command line and for `pipelines.api`."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Literal

from pipelines.config.loader import check_overrides_kept, load_recipe
from pipelines.config.recipe import Recipe
from pipelines.config.variants import apply_variants
from pipelines.core.installation import require_training
from pipelines.core.outputs import SUMMARY_FILE
from prospect.errors import ProspectError

logger = logging.getLogger(__name__)


def load_recipe_with_variants(source: str, overrides: Sequence[str], variants: Sequence[str]) -> Recipe:
    """Load the recipe `source`, and apply the `KEY=VALUE` `overrides` and then the `variants`."""
    base_recipe = load_recipe(source, overrides)
    if not variants:
        return base_recipe
    varied_recipe = apply_variants(base_recipe, variants)
    check_overrides_kept(base_recipe, varied_recipe, overrides)
    return varied_recipe


def launch_recipe(
    recipe: Recipe,
    root: Path,
    only: str | None,
    stale: Literal["keep", "redo"] | None,
    remake: Collection[str],
    variants: Sequence[str] = (),
) -> dict[str, Any]:
    """Run `recipe`, or its stage `only`, under `root`, and return the summary.

    `stale` and `remake` are the fields of the run's `ReusePolicy`. An error names the `variants` that
    have been applied to `recipe`.
    """
    require_training()
    from pipelines.core.context import ReusePolicy, RunContext
    from pipelines.orchestration.runner import PipelineRunner

    context = RunContext(recipe, root, only, ReusePolicy(stale, frozenset(remake)))
    context.reuse_policy.check_stage_names(context.get_selected_stages())
    runner = PipelineRunner.from_context(context)
    try:
        summary = runner.run_recipe()
    except ProspectError as error:
        error.variant = " ".join(variants) if error.stage else None
        raise
    logger.info("Summary: %s", root / SUMMARY_FILE)
    for announcement in runner.list_announcements():
        logger.info("%s", announcement)
    return summary
