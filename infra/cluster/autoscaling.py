"""Finds the nodes that a cluster's autoscaler can add."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import yaml

from infra.cluster.resources import LaunchableNode

HEAD_RESOURCE = "node:__internal_head__"
"""The resource that only Ray's head node has."""
MAX_NODES_PER_TYPE = 1000
"""The limit that is assumed for a node type that has none."""


class NodeType(NamedTuple):
    """The size of one type of worker node, and the maximum number of such nodes."""

    cpus: float
    gpus: float
    max_count: int


def read_autoscaler_config(gcs_port: str) -> dict[str, Any]:
    """Return the configuration of the autoscaler that serves `gcs_port`, or `{}`. Run this on the head node.

    Ray has no API for it, so the file is located through the command line of the autoscaler's process.
    """
    for process in psutil.process_iter(["cmdline"]):
        command = process.info["cmdline"] or []
        options = dict(argument.split("=", 1) for argument in command if "=" in argument)
        if "--autoscaling-config" in options and options.get("--gcs-address", "").endswith(f":{gcs_port}"):
            try:
                path = Path(process.cwd(), Path(options["--autoscaling-config"]).expanduser())
                return yaml.safe_load(path.read_text()) or {}
            except (OSError, psutil.Error, yaml.YAMLError):
                return {}
    return {}


def parse_autoscaler_config(config: Mapping[str, Any]) -> list[NodeType]:
    """Return the worker node types of `config`, which has the format of Ray's cluster YAML file."""
    cluster_limit = config.get("max_workers", MAX_NODES_PER_TYPE)
    node_types = []
    for name, fields in config.get("available_node_types", {}).items():
        default_limit = 0 if name == config.get("head_node_type") else cluster_limit
        max_count = min(fields.get("max_workers", default_limit), cluster_limit, MAX_NODES_PER_TYPE)
        node_types.append(NodeType(*_get_size(fields.get("resources", {})), max_count))
    return node_types


def parse_node_groups(node_groups: Iterable[Any], head_resources: Mapping[str, float]) -> list[NodeType]:
    """Return the worker node types among the `NodeGroupConfig` messages that a platform reported to Ray."""
    node_types = []
    for group in node_groups:
        size = _get_size(group.resources)
        is_head_group = group.max_count == 1 and size == _get_size(head_resources)
        if not is_head_group:
            max_count = MAX_NODES_PER_TYPE if group.max_count < 0 else group.max_count
            node_types.append(NodeType(*size, min(max_count, MAX_NODES_PER_TYPE)))
    return node_types


def list_launchable_nodes(
    node_types: Iterable[NodeType], live_nodes: Sequence[Mapping[str, float]]
) -> list[LaunchableNode]:
    """Return an entry for each node that can be added to `live_nodes` within the limits of `node_types`."""
    counts = Counter[tuple[float, float]]()
    for node_type in node_types:
        counts[node_type.cpus, node_type.gpus] += node_type.max_count
    counts -= Counter(_get_size(node) for node in live_nodes if HEAD_RESOURCE not in node)
    return [LaunchableNode(CPU=cpus, GPU=gpus) for cpus, gpus in counts.elements()]


def _get_size(resources: Mapping[str, float]) -> tuple[float, float]:
    return resources.get("CPU", 0), resources.get("GPU", 0)
