"""Check the installation, and say how to fix each fault"""

from argparse import ArgumentParser, Namespace
from typing import Any

from infra.storage.paths import resolve_path
from navigation.simulators import SimulatorSettings
from pipelines.cli.doctor import check_installation


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", default="runs", metavar="ROOT", help="the directory or s3:// prefix to check (default: runs)"
    )
    parser.add_argument("--python", help="the interpreter that has habitat-sim, if it is not this one")
    parser.add_argument(
        "--simulator-device",
        choices=["auto", "cpu"],
        default="auto",
        help="the value of simulator.device to check",
    )


def run(arguments: Namespace) -> dict[str, Any]:
    simulator = SimulatorSettings(python=arguments.python, device=arguments.simulator_device)
    return check_installation(resolve_path(arguments.out), simulator)


def show(result: dict[str, Any]) -> None:
    for name, check in result["checks"].items():
        print(f"{'ok' if check['ok'] else 'FAULT':<6}{name:<11} {check['text']}")
