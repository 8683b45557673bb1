"""What serving adds to a 640 x 480 turn: the round trip from another process, less the forward pass.

The baseline serves one request at a time with `generate`, as StreamVLN does, and pays nothing for HTTP.
"""

import argparse
import json
import multiprocessing
import secrets
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import torch
import urllib3

from benchmarks.baseline_agent import BaselineAgent
from benchmarks.common import (
    INSTRUCTION,
    build_agent,
    build_model_config,
    compute_agreement,
    generate_frames,
    get_hardware_name,
    time_call,
)
from model.agent import Agent
from pipelines.data.frames import decode_frames
from pipelines.serve.app import build_app
from pipelines.serve.server import Listener
from pipelines.serve.sessions import SessionManager
from prospect.actions import Chunk
from prospect.client import Client
from prospect.embodiment import Embodiment
from prospect.images import encode_image
from prospect.protocol import Limits, StepResponse

TURN_COUNT = 120
ROBOT_COUNT = 16
TimedTurns = list[tuple[StepResponse, float]]


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the benchmark with the command line's options, and return its figures by name."""
    config = build_model_config(arguments.size)
    images = generate_frames("paper", TURN_COUNT)
    jpegs = [encode_image(image, "jpeg") for image in images]
    pngs = [encode_image(image, "png") for image in images]
    agent = _disable_stop(build_agent(config))
    listener = Listener.bind_port("127.0.0.1", 0)
    token = secrets.token_hex()
    limits = Limits(max_sessions=ROBOT_COUNT + 1, max_spin=1e6)
    app = build_app(SessionManager(agent, Embodiment(), limits, None), token)
    threading.Thread(target=listener.serve_app, args=[app], daemon=True).start()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client_process:
        jpeg_turns = client_process.submit(_run_client_session, listener.url, token, jpegs).result()
        png_turns = client_process.submit(_run_client_session, listener.url, token, pngs).result()
        streamvln_turns = client_process.submit(_run_streamvln_session, listener.url, token, jpegs).result()
        turns_per_second = client_process.submit(_measure_throughput, listener.url, token, jpegs).result()
    listener.request_stop()

    baseline = BaselineAgent.start(agent, INSTRUCTION)
    chunks = [response.actions for response, _ in jpeg_turns]

    def run_baseline_turn(jpeg: bytes, executed: Chunk) -> Chunk:
        return baseline.step(decode_frames([jpeg])[0], executed)

    baseline_results = map(time_call, [run_baseline_turn] * TURN_COUNT, jpegs, [(), *chunks])
    baseline_chunks, seconds = zip(*baseline_results, strict=True)
    round_trip = statistics.median(elapsed for _, elapsed in jpeg_turns)
    baseline_turn_seconds = statistics.median(seconds)
    return {
        "hardware": get_hardware_name(),
        "size": arguments.size,
        "jpeg_kb": len(jpegs[0]) / 1e3,
        "added_ms": statistics.median(_compute_overhead_ms(jpeg_turns)),
        "added_p95_ms": statistics.quantiles(_compute_overhead_ms(jpeg_turns), n=20)[-1],
        "eval_vln_added_ms": statistics.median(_compute_overhead_ms(streamvln_turns)),
        "png_added_ms": statistics.median(_compute_overhead_ms(png_turns)),
        "round_trip_ms": 1e3 * round_trip,
        "baseline_turn_ms": 1e3 * baseline_turn_seconds,
        "agreement": compute_agreement(chunks, list(baseline_chunks), config),
        "one_robot_speedup": baseline_turn_seconds / round_trip,
        "robots": ROBOT_COUNT,
        "turns_per_s": turns_per_second,
        "speedup": turns_per_second * baseline_turn_seconds,
    }


@torch.no_grad()
def _disable_stop(agent: Agent) -> Agent:
    """Set STOP's logit to the mean of the moves' logits, so that it is never chosen and no session ends."""
    head = agent.policy.language.get_output_embeddings().weight
    stop, *moves = agent.prompt_builder.actions
    head[stop] = head[moves].mean(0)
    return Agent(agent.policy, agent.spatial, agent.prompt_builder)


def _compute_overhead_ms(turns: TimedTurns) -> list[float]:
    return [1e3 * elapsed - response.timing.model_ms for response, elapsed in turns if response.timing]


def _time_turns(step: Callable[[bytes], StepResponse], uploads: list[bytes]) -> TimedTurns:
    turns = []
    for upload in uploads:
        start_time = time.perf_counter()
        turns.append((step(upload), time.perf_counter() - start_time))
    if turns[-1][0].ended:
        raise SystemExit(f"A session ended early. {turns[-1][0].reason}")
    return turns


def _run_client_session(url: str, token: str, uploads: list[bytes]) -> TimedTurns:
    with Client(url, token, timeout=600).open(INSTRUCTION) as session:
        return _time_turns(session.step, uploads)


def _run_streamvln_session(url: str, token: str, uploads: list[bytes]) -> TimedTurns:
    """Open a new connection for each turn, as StreamVLN's client does."""
    headers = urllib3.make_headers(basic_auth=f"robot:{token}") | {"Connection": "close"}

    def step(upload: bytes) -> StepResponse:
        fields: Any = {"image": ("rgb_image", upload), "json": json.dumps({"reset": upload is uploads[0]})}
        response = urllib3.request(
            "POST",
            f"{url}/eval_vln?instruction={INSTRUCTION.strip()}",
            fields=fields,
            headers=headers,
            timeout=600,
        )
        return StepResponse.model_validate_json(response.data)

    return _time_turns(step, uploads)


def _measure_throughput(url: str, token: str, uploads: list[bytes]) -> float:
    """Return the total turns per second of `ROBOT_COUNT` concurrent sessions."""
    start_time = time.perf_counter()
    with ThreadPoolExecutor(ROBOT_COUNT) as threads:
        turns = sum(
            threads.map(lambda _: len(_run_client_session(url, token, uploads[:40])), range(ROBOT_COUNT))
        )
    return turns / (time.perf_counter() - start_time)
