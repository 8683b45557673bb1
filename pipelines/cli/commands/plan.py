"""Check a recipe's inputs and hardware, estimate its cost, and say which outputs a run would reuse"""

from argparse import ArgumentParser, Namespace
from typing import Any

from rich import filesize
from rich.console import Console
from rich.table import Column, Table

from infra.storage.paths import resolve_path
from pipelines.cli import recipe_arguments
from pipelines.cli.terminal_text import align_columns, print_lines
from pipelines.core.installation import require_training


def add_arguments(parser: ArgumentParser) -> None:
    recipe_arguments.add_recipe_arguments(parser, default_root="runs")


def run(arguments: Namespace) -> dict[str, Any]:
    require_training()
    from pipelines.core.context import RunContext
    from pipelines.orchestration.estimates import build_plan

    policy = recipe_arguments.get_reuse_policy(arguments)
    recipe = recipe_arguments.read_recipe(arguments)
    return build_plan(RunContext(recipe, resolve_path(arguments.out), arguments.only, policy))


def show(result: dict[str, Any]) -> None:
    columns: dict[str, tuple[str, Any]] = {
        "samples": ("samples", "{:,}".format),
        "disk_bytes": ("disk", filesize.decimal),
        "gpu_bytes": ("GPU\nmemory", filesize.decimal),
        "host_bytes": ("host\nmemory", filesize.decimal),
        "gpu_hours": ("GPU-\nhours", "{:.1f}".format),
        "published": ("published", str),
    }
    headers = (
        Column(title, justify="right", no_wrap=key != "published") for key, (title, _) in columns.items()
    )
    table = Table(Column("stage", no_wrap=True), *headers, box=None)
    for name, estimate in result["stages"].items():
        cells = [
            format_value(estimate[key]) if key in estimate else ""
            for key, (_, format_value) in columns.items()
        ]
        table.add_row(name, *cells)
    total_hours = sum(estimate.get("gpu_hours", 0) for estimate in result["stages"].values())
    table.add_row("total", *(f"{total_hours:.1f}" if key == "gpu_hours" else "" for key in columns))
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(table)
    console.print("", result["assumptions"], sep="\n")
    plans = result["outputs"]
    if any(plan["action"] not in ("compute", "skip", "unknown") for plan in plans.values()):
        rows = [[name, plan["action"], "; ".join(plan["reasons"])] for name, plan in plans.items()]
        print_lines(["", *align_columns([["stage", "action", "reason"], *rows])])
    elif any(plan["action"] == "compute" for plan in plans.values()):
        console.print("\nThe root has no output to keep, so every selected stage will be computed.")
    console.print("", *_format_hardware(**result["hardware"]), sep="\n", soft_wrap=True)
    for problem in result["problems"]:
        console.print(f"\nerror: {problem}", soft_wrap=True)
    console.print(
        f"\n{len(result['problems'])} to fix." if result["problems"] else "\nEvery input is in place."
    )


def _format_hardware(
    cpus: int, gpu_bytes: list[int], host_bytes: int, shortfalls: dict[str, str]
) -> list[str]:
    stages: dict[str, list[str]] = {}
    for name, reason in shortfalls.items():
        stages.setdefault(reason, []).append(name)
    verdict = "These stages need another, or a cluster:" if shortfalls else "Every stage fits it."
    lines = (f"  {', '.join(names)}: {reason}" for reason, names in stages.items())
    memory = filesize.decimal(host_bytes)
    return [f"This machine has {cpus} CPUs, {memory} of memory and {len(gpu_bytes)} GPUs. {verdict}", *lines]
