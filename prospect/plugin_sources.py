"""Finds the source files of plugins from other packages, in order to hash them or copy them to a cluster."""

import ast
import functools
import logging
import shutil
from collections.abc import Iterable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from pathlib import Path

from prospect.files import hash_file
from prospect.plugins import (
    IMPORT_PATH,
    find_top_level_spec,
    list_entry_points,
    list_loaded_modules,
    list_trusted_paths,
)

logger = logging.getLogger(__name__)

PACKAGES = "prospect", "model", "navigation", "infra", "pipelines"
"""The top-level packages of PROSPECT itself."""
INSTALLATION_DIRECTORIES = "site-packages", "dist-packages"
MAX_PACKAGE_BYTES = 100 * 2**20
"""The size above which a package is not copied. Ray limits the size of an upload."""

PackageFiles = dict[str, Path]
"""The files of a top-level package or module, by their paths relative to its entry of `sys.path`."""


def hash_plugin_sources(module_names: Iterable[str]) -> dict[str, str]:
    """Return the checksum of each Python file that `find_packages` finds, wherever it is installed."""
    return {
        relative_path: hash_file(path)
        for files in find_packages(module_names).values()
        for relative_path, path in files.items()
        if path.suffix == ".py"
    }


def find_packages(module_names: Iterable[str]) -> dict[str, PackageFiles]:
    """Return the files of the top-level packages of `module_names`, except for `PACKAGES`. Imports nothing.

    The result includes what a package that is not installed imports from the directory that contains it.
    """
    packages: dict[str, PackageFiles] = {}
    pending_names = [name.partition(".")[0] for name in module_names]
    while pending_names:
        name = pending_names.pop()
        if name in packages or name in PACKAGES:
            continue
        if spec := find_top_level_spec(name):
            packages[name] = _list_package_files(spec)
            pending_names += _list_sibling_imports(packages[name])
    return packages


def copy_plugins(target_directory: Path) -> dict[str, str]:
    """Copy the loaded, installed and trusted plugins, so that `target_directory` on `sys.path` provides them.

    Returns the checksum of each copied file, by its relative path.
    """
    module_names = list_loaded_modules()
    module_names += [entry_point.module for entry_point in list_entry_points()]
    module_names += [path.partition(":")[0] for path in list_trusted_paths() if IMPORT_PATH.fullmatch(path)]
    checksums = {}
    for name, files in find_packages(module_names).items():
        if reason := _find_copy_obstacle(files):
            logger.warning(
                "warning: %s is not uploaded, because it %s. Install it on the nodes.", name, reason
            )
            continue
        for relative_path, path in files.items():
            (target_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target_directory / relative_path)
            checksums[relative_path] = hash_file(path)
    _write_distribution_metadata(target_directory)
    return checksums


def _list_package_files(spec: ModuleSpec) -> PackageFiles:
    if spec.submodule_search_locations is None:
        return {Path(spec.origin).name: Path(spec.origin)} if spec.origin and spec.has_location else {}
    # A directory without `__init__.py` may be a whole project, with data and outputs.
    pattern = "*" if spec.has_location else "*.py"
    files: PackageFiles = {}
    for directory in map(Path, spec.submodule_search_locations):
        for path in sorted(directory.rglob(pattern)):
            relative_path = path.relative_to(directory)
            is_ignored = any(part.startswith((".", "__pycache__")) for part in relative_path.parts)
            if path.is_file() and not is_ignored:
                files.setdefault(f"{spec.name}/{relative_path}", path)
    return files


def _list_sibling_imports(files: PackageFiles) -> Iterator[str]:
    for relative_path, path in files.items():
        search_directory = path.parents[relative_path.count("/")]
        if path.suffix != ".py" or search_directory.name in INSTALLATION_DIRECTORIES:
            continue
        for name in _parse_imported_names(path.read_bytes()) - set(PACKAGES):
            sibling = PathFinder.find_spec(name, [str(search_directory)])
            spec = sibling and find_top_level_spec(name)
            # A directory such as `wandb/` does not shadow the installed library of that name.
            if sibling and spec and spec.origin == sibling.origin:
                yield name


@functools.cache
def _parse_imported_names(source: bytes) -> frozenset[str]:
    """Return the top-level names of the absolute imports in `source`, including those inside functions."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # Such a file cannot be imported, so it imports nothing.
        return frozenset()
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return frozenset(name.partition(".")[0] for name in names) - {"__main__"}


def _find_copy_obstacle(files: PackageFiles) -> str | None:
    if any(path.name.endswith(tuple(EXTENSION_SUFFIXES)) for path in files.values()):
        return "has compiled extensions"
    if sum(path.stat().st_size for path in files.values()) > MAX_PACKAGE_BYTES:
        return f"is larger than {MAX_PACKAGE_BYTES // 2**20} MiB"
    return None


def _write_distribution_metadata(target_directory: Path) -> None:
    """Write the `.dist-info` directories from which `importlib.metadata` reads the entry points."""
    for distribution in {entry_point.dist for entry_point in list_entry_points()}:
        assert distribution
        directory = (
            target_directory / f"{distribution.name.replace('-', '_')}-{distribution.version}.dist-info"
        )
        directory.mkdir(parents=True, exist_ok=True)
        metadata = f"Metadata-Version: 2.1\nName: {distribution.name}\nVersion: {distribution.version}\n"
        (directory / "METADATA").write_text(metadata)
        (directory / "entry_points.txt").write_text(distribution.read_text("entry_points.txt") or "")
