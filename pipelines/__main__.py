"""`python -m pipelines` is `prospect`, where the code was shipped and not installed."""

from pipelines.cli import main

raise SystemExit(main())
