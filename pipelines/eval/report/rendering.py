"""Renders a report's maps and videos from stored poses. A frame depends only on the pose."""

import io
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from PIL import Image, ImageFilter

from infra.storage.files import download_cached
from navigation.simulators import Simulator, SimulatorSettings
from navigation.simulators.restarting import RestartingSimulator
from pipelines.data.scenes import list_scene_files
from pipelines.eval.results import EpisodeResult, EvalResult
from pipelines.rollout.lighting import apply_lighting
from prospect.embodiment import Embodiment
from prospect.errors import InputError, ProspectError
from prospect.settings import hash_json

MAP_CELL_METRES = 0.05
"""Side length of a map's pixel in metres."""
POINTS_PER_SQUARE_METRE = 800
MAX_POINT_COUNT = 600_000
"""A map is rendered from navigable points, sampled at that density up to this total."""
VIDEO_FRAME_RATE = 8
"""Frames per second of a video, which has one frame per action."""
MIN_VIDEO_WIDTH = 384
"""A narrower camera is scaled up to this width for videos, with the same field of view."""
NO_SCENES = "The results do not say where their scenes are. --episodes and --scenes do."

EpisodeKey = tuple[str, str]
"""A result's name and an episode's id."""


class FloorMap(NamedTuple):
    """A top-down image of one floor, and the world coordinates `x` and `z` of its top left corner."""

    png: bytes
    """White where the agent can stand. X grows to the right, and Z downwards."""
    x: float
    z: float


@dataclass
class RenderedMedia:
    """The maps and videos of episodes, and a message for each rendering failure."""

    maps: dict[EpisodeKey, FloorMap] = field(default_factory=dict)
    videos: dict[EpisodeKey, bytes] = field(default_factory=dict)
    """MP4, with a frame for each pose."""
    problems: list[str] = field(default_factory=list)

    def __add__(self, other: "RenderedMedia") -> "RenderedMedia":
        return RenderedMedia(
            self.maps | other.maps, self.videos | other.videos, self.problems + other.problems
        )


@dataclass
class SceneRenderRequest:
    """The maps and videos to render in one scene."""

    scene: Path
    backend: str
    embodiment: Embodiment
    heights: dict[EpisodeKey, tuple[float, float]] = field(default_factory=dict)
    """The lowest and highest y coordinate to include in each episode's map."""
    clips: dict[EpisodeKey, tuple[np.ndarray, dict[str, Any]]] = field(default_factory=dict)
    """The poses [frames, 4] of each video, and the conditions of its result."""


def select_video_episodes(
    results: Sequence[EvalResult], count: int, episode_ids: Sequence[str] = ()
) -> set[EpisodeKey]:
    """Return the keys of the episodes with `episode_ids`, and of `count` more, to render as videos.

    Those `count` are taken round-robin from each episode kind of each result, starting with successes.
    Raises `InputError` if no result has poses for one of `episode_ids`.
    """
    requested_keys = {
        (result.name, episode.id)
        for result in results
        for episode in result.episodes
        if episode.id in episode_ids and len(episode.poses)
    }
    unknown_ids = set(episode_ids) - {episode_id for _, episode_id in requested_keys}
    if unknown_ids:
        raise InputError(f"No result has a stored path for episode {min(unknown_ids)}. Check the id.")
    groups: dict[tuple[str, str], list[EpisodeKey]] = {}
    for result in results:
        for episode in sorted(result.episodes, key=lambda episode: hash_json(episode.id)):
            if len(episode.poses) and episode.scene in result.scenes:
                kind = result.classify_episode(episode)
                groups.setdefault((kind, result.name), []).append((result.name, episode.id))
    successes_first = [groups[key] for key in sorted(groups, key=lambda key: key[0] != "success")]
    interleaved_keys = itertools.chain.from_iterable(itertools.zip_longest(*successes_first))
    return requested_keys | set(itertools.islice(filter(None, interleaved_keys), count))


def plan_render_requests(
    results: Sequence[EvalResult], video_keys: set[EpisodeKey]
) -> list[SceneRenderRequest]:
    """Return one request per backend, embodiment and scene, sorted in that order.

    Every episode whose scene file is known gets a map, and those in `video_keys` also get a video.
    """
    requests: dict[tuple[str, ...], SceneRenderRequest] = {}
    for result in results:
        if not result.conditions:
            continue
        backend = "builtin" if result.conditions["simulator"].startswith("builtin") else "habitat"
        embodiment = _scale_camera_for_video(Embodiment(**result.conditions["embodiment"]))
        simulator_key = backend, repr(embodiment)
        for episode in result.episodes:
            scene = result.scenes.get(episode.scene or "")
            if not scene:
                continue
            request = requests.setdefault(
                (*simulator_key, str(scene)), SceneRenderRequest(scene, backend, embodiment)
            )
            key = result.name, episode.id
            request.heights[key] = _compute_height_range(episode)
            if key in video_keys:
                request.clips[key] = episode.poses, result.conditions
    return [requests[key] for key in sorted(requests)]


def render_media(
    settings: SimulatorSettings, use_gpu: bool, requests: Sequence[SceneRenderRequest]
) -> RenderedMedia:
    """Render `requests`. Media that cannot be rendered is omitted, and the cause is added to `problems`."""
    media = RenderedMedia()
    for (backend, embodiment), group in itertools.groupby(
        requests, lambda request: (request.backend, request.embodiment)
    ):
        try:
            backend_settings = settings.copy_with_overrides({"backend": backend})
            with RestartingSimulator.start(backend_settings, embodiment, use_gpu) as simulator:
                for request in group:
                    media += _render_scene(simulator, request)
        except ProspectError as error:
            media.problems.append(str(error))
    return media


def _render_scene(simulator: Simulator, request: SceneRenderRequest) -> RenderedMedia:
    if not request.scene.is_file():
        return RenderedMedia(
            problems=[f"{request.scene} does not exist. --scenes says where the scenes are now."]
        )
    simulator.load(download_cached(*list_scene_files(request.scene)))
    points = _sample_navigable_points(simulator)
    maps_by_range = {}
    for low, high in set(request.heights.values()):
        is_in_range = (low <= points[:, 1]) & (points[:, 1] <= high)
        maps_by_range[low, high] = _render_floor_map(points[is_in_range])
    maps = {}
    for key, height_range in request.heights.items():
        floor_map = maps_by_range[height_range]
        if floor_map:
            maps[key] = floor_map
    videos = {
        key: encode_video(_render_frames(simulator, key[1], *clip)) for key, clip in request.clips.items()
    }
    return RenderedMedia(maps, videos)


def compute_video_size(width: int, height: int) -> tuple[int, int]:
    """Return the width and height of a video of frames of that size. H.264 needs even sides."""
    scale = max(MIN_VIDEO_WIDTH / width, 1)
    return 2 * round(scale * width / 2), 2 * round(scale * height / 2)


def _scale_camera_for_video(embodiment: Embodiment) -> Embodiment:
    width, height = compute_video_size(embodiment.camera.width, embodiment.camera.height)
    return embodiment.copy_with_overrides({"camera": {"width": width, "height": height}})


def _compute_height_range(episode: EpisodeResult) -> tuple[float, float]:
    """Return the episode's y range, rounded outwards so that the episodes of one floor share a map."""
    heights = [*episode.poses[:, 1].tolist(), *(point[1] for point in episode.reference_path or ())]
    return math.floor(2 * min(heights) - 0.5) / 2, math.ceil(2 * max(heights) + 0.5) / 2


def _sample_navigable_points(simulator: Simulator) -> np.ndarray:
    # Estimate the floor area from the number of 0.5 m cells that a small sample covers.
    cells = np.floor(np.nan_to_num(simulator.sample_points(3000, 0)) * 2)
    area = len(np.unique(cells, axis=0)) / 4
    return np.array(simulator.sample_points(min(int(POINTS_PER_SQUARE_METRE * area), MAX_POINT_COUNT), 0))


def _render_floor_map(points: np.ndarray) -> FloorMap | None:
    if not len(points):
        return None
    corner = points[:, ::2].min(axis=0) - 2.5 * MAP_CELL_METRES
    xs, zs = ((points[:, ::2] - corner) / MAP_CELL_METRES).astype(int).T
    floor = np.zeros((zs.max() + 3, xs.max() + 3), np.uint8)
    floor[zs, xs] = 255
    without_gaps = Image.fromarray(floor).filter(ImageFilter.MaxFilter(3)).filter(ImageFilter.MinFilter(3))
    png = io.BytesIO()
    without_gaps.convert("1").save(png, "png", transparency=0)
    return FloorMap(png.getvalue(), *corner.tolist())


def _render_frames(
    simulator: Simulator, episode_id: str, poses: np.ndarray, conditions: dict[str, Any]
) -> Iterator[np.ndarray]:
    for step, pose in enumerate(poses.tolist()):
        (view,) = simulator.render_frames([tuple(pose)])
        yield apply_lighting(view, conditions["lighting"], conditions["seed"], episode_id, step)


def encode_video(frames: Iterator[np.ndarray]) -> bytes:
    """Return `frames`, each uint8 RGB [height, width, 3] with even sides, as an MP4."""
    first_frame = next(frames)
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as video:
        options = {"crf": "28", "preset": "veryfast", "g": "16", "bf": "0"}  # Quick to seek in.
        stream = video.add_stream(
            "libx264", VIDEO_FRAME_RATE, options, height=len(first_frame), width=first_frame.shape[1]
        )
        for frame in itertools.chain([first_frame], frames):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        video.mux(stream.encode())
    return file.getvalue()
