"""The arguments and helpers shared by the commands that read evaluation results."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from infra.storage.paths import resolve_path
from pipelines.core.outputs import MANIFEST_FILE, Output, locate_output
from prospect.errors import InputError, suggest_name

if TYPE_CHECKING:
    from pipelines.eval.results import EvalResult

RESULTS_HELP = "an evaluation's directory, the root of a run, or another codebase's result file or directory"


def add_selection_arguments(parser: ArgumentParser) -> None:
    """Add the options that `read_selected_results` reads."""
    parser.add_argument(
        "--name", action="append", default=[], help="keep only the result of this name; may be repeated"
    )
    parser.add_argument("--episodes", help="the episodes, for results that do not record them")
    parser.add_argument(
        "--language",
        action="append",
        default=[],
        help="keep only --episodes in this language; may be repeated",
    )


def add_rescoring_argument(parser: ArgumentParser) -> None:
    """Add the option with which `read_selected_results` rescores."""
    parser.add_argument(
        "--success-distance", type=float, metavar="METRES", help="rescore the stored paths at this distance"
    )


def add_rendering_arguments(parser: ArgumentParser) -> None:
    """Add the options that locate the scenes and the simulator."""
    parser.add_argument(
        "--scenes", help="the directory of the scenes, if not where the evaluation found them"
    )
    parser.add_argument("--python", help="the interpreter that has habitat-sim, if it is not this one")


def read_selected_results(texts: list[str], arguments: Namespace) -> list["EvalResult"]:
    """Read the results at the paths `texts`, and apply `select_results` and `--success-distance`."""
    from pipelines.eval.report.rescoring import rescore_result
    from pipelines.eval.report.sources import read_results

    results = select_results(read_results(texts) if texts else [], arguments)
    if vars(arguments).get("success_distance") is None:
        return results
    if not results:
        raise InputError("--success-distance rescores evaluations, and none is named. Remove it.")
    return [rescore_result(result, arguments.success_distance) for result in results]


def select_results(results: list["EvalResult"], arguments: Namespace) -> list["EvalResult"]:
    """Filter `results` by `--name`, and attach `--episodes` and `--scenes` to them."""
    from navigation.episodes import read_episodes
    from pipelines.eval.report.sources import attach_episodes, attach_scenes

    if arguments.language and not arguments.episodes:
        raise InputError("--language filters --episodes, which is not given. Add it, or remove --language.")
    results_by_name = {result.name: result for result in results}
    unknown = [name for name in arguments.name if name not in results_by_name]
    if unknown:
        raise InputError(f"No result is called {unknown[0]!r}. {suggest_name(unknown[0], results_by_name)}")
    results = [results_by_name[name] for name in dict.fromkeys(arguments.name or results_by_name)]
    scenes: Path | None = resolve_path(arguments.scenes) if vars(arguments).get("scenes") else None
    if arguments.episodes:
        path = locate_output(arguments.episodes)
        if path.is_dir():
            from pipelines.core.episode_datasets import EPISODES_FILE, SCENES_DIRECTORY

            scenes = scenes or path / SCENES_DIRECTORY
            path = path / EPISODES_FILE
        episodes = read_episodes(path, languages=arguments.language)
        for result in results:
            if any(episode.goals is None for episode in result.episodes):
                attach_episodes(result, episodes)
    for result in results:
        if scenes:
            attach_scenes(result, scenes)
    return results


def get_single_result(results: list["EvalResult"]) -> "EvalResult":
    """Return the only element of `results`, or raise `InputError` if there are several."""
    if len(results) > 1:
        names = ", ".join(result.name for result in results)
        raise InputError(f"That is several results. Choose one by --name: {names}.")
    return results[0]


def resolve_destination(text: str, suffixes: list[str]) -> Path:
    """Validate the `--out` path `text`, which may replace neither results nor a file of a finished output."""
    from pipelines.eval.report.sources import holds_results

    path = resolve_path(text)
    if path.suffix not in suffixes:
        raise InputError(f"--out {text}: the name must end in one of {', '.join(suffixes)}.")
    if path.is_file() and path.suffix in (".json", ".jsonl") and holds_results(path):
        raise InputError(f"--out would overwrite the results in {path}. Choose another name.")
    output = Output.find_finished(path.parent)
    if output and path.name in [MANIFEST_FILE, *output.manifest.files]:
        raise InputError(f"--out would overwrite {path}, a file of a finished output. Choose another name.")
    return path
