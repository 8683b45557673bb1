"""Runs a function on every rank of a gloo process group, on the loopback interface and without Ray."""

import importlib
import multiprocessing
import os
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import distributed

from pipelines.train.process_group import init_process_group

T = TypeVar("T")

PRELOADED_MODULE = "benchmarks.cpu_deepspeed"


def run_on_ranks(world_size: int, function: Callable[..., T], *arguments: Any) -> list[T]:
    """Return each rank's result. `function` must be importable by its name."""
    # The ranks are forked from one server, so they share the time and memory of importing DeepSpeed.
    multiprocessing.set_forkserver_preload([PRELOADED_MODULE])
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    server = distributed.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{rank}.pt") for rank in range(world_size)]
        torch.multiprocessing.start_processes(
            _run_rank, (server.port, paths, function, arguments), world_size, start_method="forkserver"
        )
        return [torch.load(path, weights_only=False) for path in paths]


def _run_rank(rank: int, port: int, paths: list[Path], function: Callable[..., Any], arguments: Any) -> None:
    importlib.import_module(PRELOADED_MODULE)  # The server ignores a failure to import it.
    world_size = len(paths)
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size), GLOO_SOCKET_IFNAME="lo"
    )
    torch.set_num_threads(1)
    store = distributed.TCPStore("127.0.0.1", port)
    init_process_group("gloo", store, rank, world_size)
    torch.save(function(*arguments), paths[rank])
    distributed.barrier()
    distributed.destroy_process_group()
