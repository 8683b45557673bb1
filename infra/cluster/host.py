"""Queries the memory, the processes and the file systems of this machine."""

import os
from contextlib import suppress
from pathlib import Path


def get_host_memory_bytes(
    cgroup_root: Path = Path("/sys/fs/cgroup"), membership_file: Path = Path("/proc/self/cgroup")
) -> int:
    """Return the physical memory, or the cgroup limit of a container or a Slurm job if that is lower."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    memberships = membership_file.read_text().splitlines() if membership_file.exists() else []
    for line in memberships:
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):  # The entries of cgroup v2 and cgroup v1, respectively.
            file_name = "memory.limit_in_bytes" if controllers else "memory.max"
            relative_path = Path(group.lstrip("/"))
            for ancestor in relative_path, *relative_path.parents:
                with suppress(OSError, ValueError):  # An unlimited group has no file, or the value `max`.
                    limits.append(int((cgroup_root / controllers / ancestor / file_name).read_text()))
    return min(limits)


def find_existing_ancestor(path: Path) -> Path:
    """Return the local `path` if it exists, and otherwise its nearest ancestor that does."""
    return next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())


def get_process_namespace() -> str | None:
    """Return an ID that two processes share only if a PID means the same to both. None without Linux."""
    with suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot_id} {Path('/proc/self/ns/pid').readlink()}"
    return None


def has_process_ended(pid: int, process_namespace: str | None) -> bool:
    """Return whether the process `pid` is known to have ended. One in another namespace cannot be seen."""
    if process_namespace is None or process_namespace != get_process_namespace():
        return False
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return True
    return False
