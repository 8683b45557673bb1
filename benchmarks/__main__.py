"""python -m benchmarks NAME [--size tiny|paper] [--json]"""

import argparse
import contextlib
import importlib
import json
import sys

from infra.garbage_collection import raise_gc_threshold

MODEL_BENCHMARKS = "turn", "batch", "train", "cache", "kv_cache", "drift", "encoders", "precision"
"""These need no Ray, DeepSpeed or simulator."""
PIPELINE_BENCHMARKS = "demonstrations", "eval", "serve", "input", "index", "scale", "gradients", "rollouts"
CHECKPOINT_BENCHMARKS = ("rl",)
ROOT_BENCHMARKS = ("operations",)


def main() -> None:
    """Run the benchmark that the command line names, and print its figures."""
    raise_gc_threshold()
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "name", choices=MODEL_BENCHMARKS + PIPELINE_BENCHMARKS + CHECKPOINT_BENCHMARKS + ROOT_BENCHMARKS
    )
    parser.add_argument(
        "--size", choices=["tiny", "paper"], default="tiny", help="model size, for the model benchmarks"
    )
    parser.add_argument(
        "--episodes", type=int, default=1830, help="episode count (default: about R2R val-unseen's)"
    )
    parser.add_argument(
        "--instructions", type=int, default=3, help="instructions per path in `demonstrations` (R2R has 3)"
    )
    parser.add_argument("--habitat", metavar="PYTHON", help="use the habitat-sim of this interpreter")
    parser.add_argument(
        "--checkpoint",
        default="runs/demo/train2",
        help="checkpoint for `eval`, `rl`, `scale` and `precision`",
    )
    parser.add_argument("--root", help="a directory or s3:// prefix for `input` and `operations`")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        result = importlib.import_module(f"benchmarks.{arguments.name}").run(arguments)
    if arguments.json:
        print(json.dumps(result))
    else:
        for key, value in result.items():
            print(f"{key:<32}{value:.4g}" if isinstance(value, float) else f"{key:<32}{value}")


if __name__ == "__main__":
    main()
