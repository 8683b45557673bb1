"""The `export` stage: writes the recipe's untrained model as a checkpoint."""

from pathlib import Path
from typing import Any

from infra.cluster.resources import WorkerPoolSpec
from infra.storage.files import publish_directory
from model.card import Card
from pipelines.core.job import Job
from pipelines.core.lineage import LineageResolver
from pipelines.core.progress import Progress
from pipelines.core.weights import download_weights
from pipelines.train.loss_checks import check_losses


class ExportJob(Job):
    """Writes the initial weights of the recipe's model as a checkpoint."""

    PRODUCT = "checkpoint"
    SOURCES = ("model/**/*.py",)

    def resolve_inputs(self) -> None:
        self.card = Card.from_model(self.context.get_model_config(None), self.context.recipe.embodiment)
        check_losses(self.card.model, {})

    def get_fingerprint_inputs(self) -> dict[str, Any]:
        return self.card.get_fingerprint_fields()

    def write_output(
        self, output_directory: Path, pool: WorkerPoolSpec, progress: Progress
    ) -> dict[str, Any]:
        from model.loading.checkpoint import PARTS, build_checkpoint_layout, save_checkpoint
        from model.loading.initialization import init_prompt_builder, iterate_initial_weights

        config = download_weights(self.card.model)
        layout = build_checkpoint_layout(config)
        tokenizer = init_prompt_builder(config, []).tokenizer
        weights = (item for part in PARTS for item in iterate_initial_weights(config, part))
        with publish_directory(output_directory) as temporary_directory:
            training_data = LineageResolver(self.context).collect_training_data(self.card, [], None)
            training_data.write(temporary_directory)
            save_checkpoint(temporary_directory, self.card, tokenizer, layout, weights)
        return {"parameters": sum(tensor.numel() for tensor in layout.values())}

    def format_summary(self, result: dict[str, Any]) -> str:
        return f"{result['parameters']:,} parameters, untrained"
