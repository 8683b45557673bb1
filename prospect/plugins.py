"""Loads plugins: modules of a built-in package, entry points, and import paths such as `module:Name`."""

import functools
import importlib
import importlib.metadata
import importlib.util
import os
import pkgutil
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import Field, ValidationError, WithJsonSchema, model_validator

from prospect.errors import InputError, suggest_name
from prospect.settings import FINGERPRINT_IF_NON_DEFAULT, Settings

IMPORT_PATH = re.compile(r"[^\W\d]\w*(\.\w+)*:\w+")
TRUST_VARIABLE = "PROSPECT_TRUSTED_PLUGINS"
"""The environment variable that lists, with commas, the import paths that a checkpoint may name."""
DIRECTORY_VARIABLE = "PROSPECT_PLUGIN_DIRECTORY"
"""The environment variable that replaces the working directory as the last place to search for a module."""

PluginSettings = Annotated[
    Any,
    Field(validate_default=True, exclude_if=lambda settings: settings is None),
    WithJsonSchema({"type": "object"}),
    FINGERPRINT_IF_NON_DEFAULT,
]
"""The type of a field that holds the result of `PluginKind.parse_settings`. Its default must be None."""

_loaded_modules: set[str] = set()


class PluginError(InputError, ValueError):
    """A plugin cannot be loaded, or its settings are invalid. pydantic reports it as a field's error."""


class WeightedTerm(Settings):
    """The base of a plugin's settings in a weighted sum. A number is shorthand for `{weight: NUMBER}`."""

    @model_validator(mode="before")
    @classmethod
    def _expand_weight(cls, value: Any) -> Any:
        return value if isinstance(value, dict | WeightedTerm) else {"weight": value}


@dataclass(frozen=True)
class PluginKind:
    """One extension point. A name is an import path, a module of `package`, or else an entry point."""

    noun: str
    """What error messages call a plugin of this kind."""
    package: str
    """The package of the built-in plugins, which has one module for each."""
    group: str
    """The entry point group. It starts with `prospect.`."""
    attribute: str | None = None
    """The attribute that is the plugin in a built-in module. With None, the module itself is."""
    base: str | None = None
    """The import path of the class of which each plugin is an instance. With None, the caller checks."""

    def list_names(self) -> list[str]:
        """Return the names of the built-in plugins, and then of the entry points. Imports none of them."""
        entry_point_names = [name for name, _ in self._list_entry_points()]
        return list(dict.fromkeys([*list_plugins(self.package), *sorted(entry_point_names)]))

    def is_builtin(self, name: str) -> bool:
        """Return whether `name` is a module of `package`."""
        return name in list_plugins(self.package)

    def validate_name(self, name: str) -> str:
        """Return `name` if it is known or has the form of an import path. Imports no plugin."""
        self._get_target(name)
        return name

    def get_module_name(self, name: str) -> str:
        """Return the name of the module that defines the plugin `name`, without importing it."""
        return self._get_target(name).partition(":")[0]

    def load(self, name: str) -> Any:
        """Import and return the plugin `name`. Raises `PluginError`.

        Call `require_trusted` first if `name` comes from a checkpoint.
        """
        if self.is_builtin(name):
            module = load_plugin(self.package, name)
            return getattr(module, self.attribute) if self.attribute else module
        target = self._get_target(name)
        module_name = target.partition(":")[0]
        if module_name == "__main__":
            raise PluginError(f"Workers cannot import the {self.noun} {name}. Move it to a module.")
        try:
            find_top_level_spec(module_name)
            plugin = pkgutil.resolve_name(target)
        except Exception as error:  # A module can raise anything while it is imported.
            raise PluginError(
                f"The {self.noun} {name} cannot be imported: {type(error).__name__}: {error}"
            ) from error
        if self.base and not isinstance(plugin, pkgutil.resolve_name(self.base)):
            raise PluginError(f"The {self.noun} {name} must be an instance of {self.base.replace(':', '.')}.")
        _loaded_modules.add(module_name)
        return plugin

    def parse_settings(self, name: str, values: Mapping[str, Any] | Settings | None) -> Any:
        """Load the plugin `name`, and return `values` as an instance of its `settings_class` attribute.

        Returns None for a plugin that has no such class. Raises `PluginError` if `values` are invalid.
        """
        settings_class = getattr(self.load(name), "settings_class", None)
        if settings_class is None:
            if values:
                raise PluginError(f"The {self.noun} {name} has no settings. Remove them.")
            return None
        if not (isinstance(settings_class, type) and issubclass(settings_class, Settings)):
            raise PluginError(f"`settings_class` of {name} must be a subclass of prospect.settings.Settings.")
        try:
            return settings_class.model_validate({} if values is None else values)
        except ValidationError as error:
            problems = " ".join(_format_problem(problem, settings_class) for problem in error.errors())
            raise PluginError(f"The settings of the {self.noun} {name} are not valid. {problems}") from None

    def require_trusted(self, name: str, origin: object) -> None:
        """Raise `PluginError` unless the file `origin`, which anyone may have written, may load `name`.

        An import path is trusted if the user has imported its object, installed it as an entry point, or
        listed it in `TRUST_VARIABLE`.
        """
        if not IMPORT_PATH.fullmatch(name):
            if name not in self.list_names():
                raise PluginError(
                    f"{origin} needs the {self.noun} {name!r}. Install the package that has it."
                )
            return
        module_name, _, attribute = name.partition(":")
        is_imported = attribute in getattr(sys.modules.get(module_name), "__dict__", ())
        trusted_paths = {*list_trusted_paths(), *(target for _, target in self._list_entry_points())}
        if not (is_imported and self.base) and trusted_paths.isdisjoint({name, "*"}):
            raise PluginError(
                f"{origin} names the {self.noun} {name}, and importing that would run its code. "
                f"If you trust it, set {TRUST_VARIABLE}={name}."
            )

    def _get_target(self, name: str) -> str:
        """Return `module` or `module:attribute`."""
        if IMPORT_PATH.fullmatch(name):
            return name
        if self.is_builtin(name):
            return f"{self.package}.{name}"
        targets = sorted({target for entry_name, target in self._list_entry_points() if entry_name == name})
        if len(targets) > 1:
            raise PluginError(
                f"Several packages have a {self.noun} {name!r}. Use one of: {', '.join(targets)}."
            )
        if not targets:
            raise PluginError(
                f"there is no {name!r} in {self.package.replace('.', '/')}, nor among the {self.group} entry "
                f"points. {suggest_name(name, self.list_names())} An import path has the form module:Name."
            )
        return targets[0]

    def _list_entry_points(self) -> list[tuple[str, str]]:
        """Return the name and the target of each."""
        return [
            (entry_point.name, f"{entry_point.module}:{entry_point.attr or ''}")
            for entry_point in list_entry_points()
            if entry_point.group == self.group
        ]


def list_plugins(package: str) -> list[str]:
    """Return the names of the modules in `package`, without importing it."""
    spec = importlib.util.find_spec(package)
    return [module.name for module in pkgutil.iter_modules(spec.submodule_search_locations if spec else [])]


def load_plugin(package: str, name: str) -> ModuleType:
    """Import and return the module `name` of `package`."""
    return importlib.import_module(f"{package}.{name}")


def load_plugins(package: str) -> dict[str, ModuleType]:
    """Import all modules of `package`, and return them by name."""
    return {name: load_plugin(package, name) for name in list_plugins(package)}


def list_entry_points() -> list[importlib.metadata.EntryPoint]:
    """Return the installed entry points of all `prospect.*` groups."""
    return _scan_entry_points(tuple(sys.path))


def list_trusted_paths() -> list[str]:
    """Return the entries of `TRUST_VARIABLE`."""
    return os.environ.get(TRUST_VARIABLE, "").replace(",", " ").split()


def list_loaded_modules() -> list[str]:
    """Return the modules from which this process has loaded a plugin that is not built in."""
    return sorted(_loaded_modules)


def get_plugin_directory() -> Path:
    """Return the directory that is searched for a module that is not on `sys.path`."""
    return Path(os.environ.get(DIRECTORY_VARIABLE, "")).absolute()


def find_top_level_spec(module_name: str) -> ModuleSpec | None:
    """Return the spec of the top-level package of `module_name`, or None. Imports nothing.

    If only the plugin directory has that package, the directory is appended to `sys.path`. It comes last so
    that a `model.py` in it shadows nothing.
    """
    top_level_name = module_name.partition(".")[0]
    if top_level_name in sys.modules:  # `find_spec` raises for a module that was built without a spec.
        return getattr(sys.modules[top_level_name], "__spec__", None)
    if spec := importlib.util.find_spec(top_level_name):
        return spec
    importlib.invalidate_caches()
    directory = str(get_plugin_directory())
    if directory not in sys.path and PathFinder.find_spec(top_level_name, [directory]):
        sys.path.append(directory)
    return importlib.util.find_spec(top_level_name)


@functools.cache
def _scan_entry_points(_search_path: tuple[str, ...]) -> list[importlib.metadata.EntryPoint]:
    """The scan reads a file of every installed distribution, so it is cached for each `sys.path`."""
    entry_points = importlib.metadata.entry_points()
    groups = sorted(group for group in entry_points.groups if group.startswith("prospect."))
    return [entry_point for group in groups for entry_point in entry_points.select(group=group)]


def _format_problem(problem: Mapping[str, Any], settings_class: type[Settings]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return f"{key} is not a setting. {suggest_name(key, settings_class.model_fields)}"
    return f"{key}: {problem['msg']}." if key else f"{problem['msg']}."
