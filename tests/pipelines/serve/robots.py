"""A real server on a loopback port, and the robots and networks that talk to it."""

import contextlib
import io
import json
import random
import select
import socket
import socketserver
import threading
from dataclasses import dataclass
from types import SimpleNamespace
from urllib.parse import quote, urlsplit

import requests
import torch
from PIL import Image

from model.card import Card
from model.loading.checkpoint import save_checkpoint
from pipelines.serve.app import build_app
from pipelines.serve.server import Listener
from pipelines.serve.sessions import SessionManager
from prospect.client import Client
from prospect.embodiment import Camera, Embodiment
from prospect.protocol import Limits
from tests.model.tiny import INSTRUCTIONS, TinyModel, generate_frames
from tests.support import STOP

TOKEN = "a-token-for-the-tests"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
ROBOT = Embodiment(camera=Camera(width=40, height=30))


@torch.no_grad()
def make_random_checkpoint(directory, stops):
    """Write a random checkpoint whose weights are large enough for every frame and word to change its
    output.
    """
    tiny = TinyModel()
    for name, weight in tiny.policy.named_parameters():
        weight *= 3 if weight.ndim == 2 and "embed" not in name else 1
    head = tiny.policy.language.get_output_embeddings().weight
    (stop, *moves) = tiny.prompt_builder.actions
    head[stop] = torch.lerp(head[moves].mean(0), head[stop], 0.4 * stops)  # At the mean, STOP never wins.
    tensors = tiny.training_model.state_dict() | tiny.teachers.spatial.state_dict(prefix="spatial.")
    card = Card(model=tiny.config, embodiment=ROBOT, teachers="none")
    save_checkpoint(directory, card, tiny.prompt_builder.tokenizer, tensors)
    return directory


@dataclass
class Server:
    url: str
    token: str = TOKEN

    def create_client(self, **options):
        return Client(self.url, self.token, **options)

    def send_request(self, method, path, headers=BEARER, **fields):
        return requests.request(method, self.url + path, headers=headers, timeout=30, **fields)

    def create_streamvln_client(self, instruction, name="robot"):
        return self.create_raw_streamvln_client(f"?instruction={quote(instruction)}", name)

    def create_raw_streamvln_client(self, query, name="robot", **flags):
        """`query` is appended to the URL as a user typed it. `flags` are added to the `json` field."""
        url = self.url.replace("://", f"://{name}:{self.token}@")
        return StreamVlnClient(f"{url}/eval_vln{query}", **flags)


@contextlib.contextmanager
def run_server(agent, embodiment=ROBOT, record=None, tls=(), instruction=None, **limits):
    listener = Listener.bind_port("127.0.0.1", 0, *tls)
    app = build_app(SessionManager(agent, embodiment, Limits(**limits), record), TOKEN, instruction)
    thread = threading.Thread(target=listener.serve_app, args=[app])
    thread.start()
    try:
        yield Server(listener.url)
    finally:
        listener.request_stop()
        thread.join()


def encode_upload(image, image_format="png", **options):
    buffer = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        buffer, image_format, **options
    )
    return buffer.getvalue()


class StreamVlnClient:
    """Sends the same requests as StreamVLN's Go2 client, and likewise reads `action` for any status."""

    def __init__(self, url, **flags):
        self.url = url
        self.is_first_request = True
        self.response = None
        self.flags = flags

    def post_image(self, content):
        flags = {"json": json.dumps({"reset": self.is_first_request, **self.flags})}
        self.is_first_request = False
        self.response = requests.post(self.url, flags, files={"image": ("rgb_image", content, "image/jpg")})
        return tuple(self.response.json()["action"])

    def step(self, frame, image_format="png"):
        return self.post_image(encode_upload(frame[..., ::-1], image_format))


def compute_local_chunks(agent, instruction, images):
    """Return the chunks of `agent` in this process. After the first STOP, every chunk is STOP."""
    stream = agent.start(instruction)
    chunks = [()]
    for image in images:
        chunks.append((STOP,) if STOP in chunks[-1] else agent.step([stream], image[None])[0].chunk)
    return chunks[1:]


def request_chunks(session, images):
    return [session.step(image, lossless=True).actions for image in images]


def roll_out_robot(simulator, task, step):
    """Return the actions of a simulated robot that calls `step(frame)` for each chunk."""
    simulator.load(task.scene)
    pose = task.episode.start
    actions = []
    while STOP not in actions:
        chunk = step(simulator.render_frames([pose])[0])
        pose = simulator.apply_actions(pose, chunk)[-1]
        actions = [*actions, *chunk]
    return actions


def roll_out_both_routes(server, simulator, task):
    """Return the actions of `task` through the session API, and through `/eval_vln`."""
    with server.create_client().open(task.episode.instruction) as session:
        session_actions = roll_out_robot(
            simulator, task, lambda frame: session.step(frame, lossless=True).actions
        )
    client = server.create_streamvln_client(task.episode.instruction)
    return session_actions, roll_out_robot(simulator, task, client.step)


def find_stopping_episode(agent):
    """Return an episode of 3 to 9 turns: its instruction, its chunks up to STOP, and 12 frames."""
    for seed, instruction in enumerate(" ".join(INSTRUCTIONS).split()):
        images = generate_frames(12, seed)
        chunks = compute_local_chunks(agent, instruction, images)
        turn_count = 1 + sum(STOP not in chunk for chunk in chunks)
        if 3 <= turn_count <= 9:
            return SimpleNamespace(instruction=instruction, chunks=chunks[:turn_count], frames=images)
    raise AssertionError("The random checkpoint stops at once or never. Give it other weights.")


def record_sessions(agent, directory):
    """Record one episode three times: polled after STOP, closed at STOP, and abandoned after one turn."""
    episode = find_stopping_episode(agent)
    with run_server(agent, record=directory) as server:
        for frame_count in None, len(episode.chunks), 1:
            request_chunks(server.create_client().open(episode.instruction), episode.frames[:frame_count])
    return SimpleNamespace(directory=directory, **vars(episode))


class LossyRelay(socketserver.ThreadingTCPServer):
    """A relay that cuts connections, some before a request arrives and some before its reply does."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, url, drop_probability):
        super().__init__(("127.0.0.1", 0), None)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.drop_counts = {"requests": 0, "replies": 0}
        self._port = urlsplit(url).port
        self._drop_probability = drop_probability
        self._rng = random.Random(0)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def finish_request(self, robot, _address):
        with socket.create_connection(("127.0.0.1", self._port)) as server, contextlib.suppress(OSError):
            while True:
                readable_sockets, _, _ = select.select([robot, server], [], [])
                source = readable_sockets[0]
                data = source.recv(2**16)
                if not data:
                    return
                if self._rng.random() < self._drop_probability:
                    self.drop_counts["requests" if source is robot else "replies"] += 1
                    return
                destination = server if source is robot else robot
                destination.sendall(data)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
