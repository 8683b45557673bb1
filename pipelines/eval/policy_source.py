"""Resolves an evaluation's `policy` on the driver, into what its job and workers need."""

import functools
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from pipelines.config.stages.policies import POLICIES, STREAMVLN_PATH, ServerSettings, is_server_url
from pipelines.core.context import RunContext
from pipelines.eval.policies import ScriptedPolicy
from pipelines.eval.policy_controller import NavigationPolicy, PolicyController
from pipelines.eval.server_policies import ServerConnection, build_server_policy
from pipelines.rollout.controllers import Controller
from prospect.embodiment import Embodiment
from prospect.errors import InputError, format_bullets


@dataclass(frozen=True)
class PolicySource:
    """A validated policy. Build it with `resolve_policy`."""

    name: str
    settings: dict[str, Any]
    """The settings that determine its actions, as JSON values."""
    build_controller: Callable[[], Controller]
    """A picklable function that builds it in a worker."""
    is_scripted: bool = False
    """Whether it is built in, and so needs no frames and has no training data."""
    needs_goals: bool = False
    uses_seed: bool = False
    session_count: int | None = None
    """For a server, the number of episodes that all workers together may run at once."""
    embodiment: Embodiment | None = None
    """The embodiment that it is evaluated with. Before `bind_embodiment`, only a server may have one."""

    def list_plugin_modules(self) -> list[str]:
        """Return the module that defines the policy, or nothing for a server."""
        return [] if is_server_url(self.name) else [POLICIES.get_module_name(self.name)]

    def bind_embodiment(self, context: RunContext, episodes: str, default: Embodiment | None = None) -> Self:
        """Return a copy that has an embodiment for the dataset `episodes`.

        That is the server's, `default`, or the one that the episodes were generated for with the recipe's
        overrides. Raises `InputError` if the policy's actions have other sizes.
        """
        embodiment = self.embodiment or default or _get_dataset_embodiment(context, episodes)
        streamvln = Embodiment()
        has_other_actions = (embodiment.step, embodiment.turn) != (streamvln.step, streamvln.turn)
        if has_other_actions and self.name.endswith(STREAMVLN_PATH):
            raise InputError(
                f"The actions of {self.name} are {streamvln.step:g} m and {streamvln.turn:g} degrees, "
                f"but embodiment.step is {embodiment.step:g} and embodiment.turn is {embodiment.turn:g}."
            )
        return replace(self, embodiment=embodiment)


def resolve_policy(context: RunContext, name: str, settings: Any, max_steps: int) -> PolicySource:
    """Validate the policy `name` with its parsed `settings`, for episodes of up to `max_steps` actions.

    A server is contacted. Raises `InputError` if the policy cannot be evaluated.
    """
    if is_server_url(name):
        return _resolve_server(context, name, settings, max_steps)
    fields = settings.get_fingerprint_fields() if settings else {}
    policy_class = POLICIES.load(name)
    if isinstance(policy_class, type) and issubclass(policy_class, ScriptedPolicy):
        return PolicySource(
            name,
            fields,
            functools.partial(policy_class, settings, context.recipe.seed),
            is_scripted=True,
            needs_goals=policy_class.NEEDS_GOALS,
            uses_seed=policy_class.USES_SEED,
        )
    has_methods = all(callable(getattr(policy_class, method, None)) for method in ("start", "step"))
    if not isinstance(policy_class, type) or not has_methods:
        raise InputError(f"The policy {name} must be a class with the methods `start` and `step`.")
    # The settings travel as values, because a worker can import their class only through `POLICIES`.
    values = settings.model_dump(exclude_unset=True) if settings else None
    build_policy = functools.partial(_build_plugin_policy, name, values)
    return PolicySource(name, fields, functools.partial(PolicyController.from_factory, name, build_policy))


def _build_plugin_policy(name: str, values: dict[str, Any] | None) -> NavigationPolicy:
    policy_class = POLICIES.load(name)
    settings = POLICIES.parse_settings(name, values)
    return policy_class() if settings is None else policy_class(settings)


def _resolve_server(context: RunContext, url: str, settings: ServerSettings, max_steps: int) -> PolicySource:
    connection = ServerConnection.from_settings(url, settings)
    capabilities = build_server_policy(connection).probe_server()
    if capabilities.max_steps and capabilities.max_steps < max_steps:
        raise InputError(
            f"The server {url} ends a session after {capabilities.max_steps} actions, but max_steps is "
            f"{max_steps}. Raise the server's --max-steps, or lower max_steps."
        )
    embodiment = capabilities.embodiment
    conflicts = context.recipe.embodiment.find_conflicts(embodiment) if embodiment else []
    if conflicts:
        raise InputError(
            f"The recipe's embodiment contradicts the model of {url}. Remove these overrides:"
            + format_bullets(f"embodiment.{conflict}" for conflict in conflicts)
        )
    # Neither protocol identifies the model, so each run assumes a new one unless the user names it.
    fields = settings.get_fingerprint_fields() | {"model": settings.model or f"unnamed-{uuid.uuid4().hex}"}
    build_policy = functools.partial(build_server_policy, connection)
    return PolicySource(
        url,
        fields,
        functools.partial(PolicyController.from_factory, url, build_policy),
        session_count=capabilities.session_count,
        embodiment=embodiment,
    )


def _get_dataset_embodiment(context: RunContext, episodes: str) -> Embodiment:
    recipe = context.recipe
    if episodes in recipe.data or episodes in recipe.stages:
        return recipe.embodiment
    stored = Embodiment(**context.get_output(episodes, "episodes").manifest.made_from.get("embodiment", {}))
    return stored.copy_with_overrides(recipe.embodiment.model_dump(exclude_unset=True))
