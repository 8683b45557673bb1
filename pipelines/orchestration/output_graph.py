"""Determines which of a root's outputs each output depends on. When in doubt, it includes a dependency."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pipelines.core.dependencies import Attempt, get_output_key, iterate_strings, list_possible_inputs
from pipelines.core.outputs import IN_PROGRESS_FILE, MANIFEST_FILE, Manifest
from pipelines.orchestration.inventory import StoredOutput
from pipelines.orchestration.run_summary import StoredSummary
from prospect.settings import hash_json


class OutputGraph:
    """The dependencies among the `outputs` of `root`, by `STAGE/NAME`."""

    def __init__(self, root: Path, outputs: Mapping[str, StoredOutput], summary: StoredSummary) -> None:
        self._root = root
        self._outputs = outputs
        self._summary = summary

    def find_inputs(self, output: StoredOutput) -> tuple[set[str], bool]:
        """Return the outputs that `output` may depend on, and whether it is known to depend on them."""
        manifest = output.manifest
        if manifest and manifest.inputs is not None:
            return self._outputs.keys() & manifest.inputs, True
        if manifest:
            return self._infer_inputs(output, manifest), True
        if MANIFEST_FILE in output.files or IN_PROGRESS_FILE not in output.files:
            candidates = self._outputs  # It is corrupt, or an attempt of 0.3.1, which had no marker.
        else:
            with suppress(ValidationError, OSError):
                content = (self._root / output.key / IN_PROGRESS_FILE).read_bytes()
                return self._outputs.keys() & Attempt.model_validate_json(content).inputs, True
            candidates = self._legacy_outputs
        return {key for key, other in candidates.items() if _is_training_input(other)}, False

    def _infer_inputs(self, output: StoredOutput, manifest: Manifest) -> set[str]:
        """Up to 0.5.0, a manifest has only a parent, input checksums and the recipe's names."""
        inputs = self._find_by_checksum(iterate_strings(manifest.made_from))
        inputs |= self._find_in_path(manifest.parent or "")
        recipe = manifest.recipe or {}
        if output.stage not in recipe.get("stages", {}):
            return inputs | {key for key, other in self._legacy_outputs.items() if _is_training_input(other)}
        for text in _list_references(recipe, output.stage):
            outputs_in_path = self._find_in_path(text)
            inputs |= outputs_in_path
            is_stage_name = text in recipe["stages"]
            for stage in [] if outputs_in_path else text.rstrip("/").split("/")[-1:]:
                candidates = self._legacy_keys_by_stage.get(stage, set()) - {output.key}
                if candidates.isdisjoint(inputs):
                    inputs |= (is_stage_name and self._find_in_summary(output, stage)) or candidates
        return inputs

    def _find_in_summary(self, output: StoredOutput, stage: str) -> set[str]:
        """If `output` is up to date, it was made from what the summary lists for `stage`, or from a copy."""
        names = (
            name.removesuffix(output.stage) + stage for name in self._up_to_date_names.get(output.key, [])
        )
        keys = {get_output_key(self._summary.outputs.get(name, "")) for name in names}
        manifests = (self._outputs[key].manifest for key in keys & self._outputs.keys())
        return self._find_by_checksum(hash_json(manifest.files) for manifest in manifests if manifest)

    def _find_by_checksum(self, checksums: Iterable[str]) -> set[str]:
        return {key for checksum in checksums for key in self._legacy_keys_by_checksum.get(checksum, ())}

    def _find_in_path(self, text: str) -> set[str]:
        """The root may have moved, so only the components of the path are compared."""
        return self._outputs.keys() & map("/".join, itertools.pairwise(text.split("/")))

    @functools.cached_property
    def _up_to_date_names(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name, directory in self._summary.outputs.items():
            if name not in self._summary.out_of_date:
                names.setdefault(get_output_key(directory), []).append(name)
        return names

    @functools.cached_property
    def _legacy_outputs(self) -> dict[str, StoredOutput]:
        """The outputs of release 0.5.0 or earlier, which are the only ones that such an output can read."""
        return {key: output for key, output in self._outputs.items() if is_legacy_output(output)}

    @functools.cached_property
    def _legacy_keys_by_stage(self) -> dict[str, set[str]]:
        keys: dict[str, set[str]] = {}
        for key, output in self._legacy_outputs.items():
            keys.setdefault(output.stage, set()).add(key)
        return keys

    @functools.cached_property
    def _legacy_keys_by_checksum(self) -> dict[str, set[str]]:
        keys: dict[str, set[str]] = {}
        for key, output in self._legacy_outputs.items():
            assert output.manifest
            keys.setdefault(hash_json(output.manifest.files), set()).add(key)
        return keys


def is_legacy_output(output: StoredOutput) -> bool:
    """Return whether release 0.5.0 or earlier finished `output`."""
    return output.manifest is not None and output.manifest.inputs is None


def _is_training_input(output: StoredOutput) -> bool:
    """Whether `output` holds something that a resumable stage, such as training or evaluation, can read."""
    return output.manifest is not None and output.manifest.product not in ("results", "report", "latents")


def _list_references(recipe: dict[str, Any], stage_name: str) -> list[str]:
    """Return the strings by which the stage `stage_name` of a stored `recipe` may name its inputs."""
    texts = list_possible_inputs(recipe["stages"][stage_name], recipe["stages"])
    texts += iterate_strings([recipe.get("data", {}).get(text) for text in texts])
    texts += iterate_strings([recipe.get("data_root"), recipe.get("model")])
    return texts
