"""A recipe accepts `simulator.python` only where some stage would use it."""

import pytest

from pipelines.config.loader import load_recipe
from prospect.errors import InputError

BUILTIN_WITH_PYTHON = "simulator={backend: builtin, python: /opt/python}"


@pytest.mark.parametrize("results", ["[]", "[stage1]"])
def test_load_recipe_python_with_builtin_backend_is_rejected(results):
    with pytest.raises(InputError, match=r"simulator\.python has no effect with simulator\.backend=builtin"):
        load_recipe("smoke", [BUILTIN_WITH_PYTHON, f"stages.report.results={results}"])


@pytest.mark.parametrize(
    "override", ["simulator.backend=auto", "simulator.backend=habitat", "stages.report.results=runs/habitat"]
)
def test_load_recipe_python_that_can_take_effect_is_kept(override):
    assert load_recipe("smoke", [BUILTIN_WITH_PYTHON, override]).simulator.python == "/opt/python"
