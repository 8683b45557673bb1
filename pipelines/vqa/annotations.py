"""Annotation files of LLaVA-Video-178K, ScanQA and MMC4, parsed into common row types."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Discriminator, Field, Tag
from typing_extensions import TypedDict

from prospect.errors import InputError
from prospect.files import is_json_lines, read_json_lines
from prospect.json_stream import stream_list

MAX_DOCUMENT_IMAGES = 6
"""The number of images that are used from an MMC4 document, as in StreamVLN."""


@dataclass(frozen=True)
class Conversation:
    """Questions and answers about one clip."""

    media_paths: tuple[str, ...]
    """The candidate paths of the clip, relative to `media`. A clip is a video or a directory of frames."""
    pairs: list[tuple[str, str | None]]
    """Questions and answers. Test splits have no answers."""


@dataclass(frozen=True)
class Document:
    """Text with images in it."""

    sentences: list[str]
    images: list[tuple[int, str]]
    """For each image, the index of the sentence that it precedes, and its file name."""


Row = Conversation | Document

_Message = TypedDict("_Message", {"from": Literal["human", "gpt"], "value": str})


class _Chat(TypedDict):
    video: str
    data_source: NotRequired[str]
    conversations: Annotated[list[_Message], Field(min_length=2)]


class _ScanQuestion(TypedDict):
    scene_id: str
    question: str
    answers: NotRequired[list[str]]


class _Image(TypedDict):
    image_name: str
    matched_text_index: int


class _DocumentRecord(TypedDict):
    text_list: list[str]
    image_info: list[_Image]


_Record = Annotated[
    Annotated[_Chat, Tag("conversation")] | Annotated[_ScanQuestion, Tag("ScanQA")],
    Discriminator(lambda row: "ScanQA" if isinstance(row, dict) and "question" in row else "conversation"),
]


def read_questions(path: Path) -> Iterator[Row]:
    """Stream the rows of `path`: MMC4 documents from JSON Lines, and otherwise conversations."""
    if is_json_lines(path):
        return map(_parse_document, read_json_lines(path, _DocumentRecord))
    rows: Iterator[Any] = stream_list(path, _Record)  # type: ignore[arg-type]
    return (_parse_scan_question(row) if "question" in row else _parse_chat(row, path) for row in rows)


def _parse_scan_question(row: _ScanQuestion) -> Conversation:
    first_answer = next(iter(row.get("answers", [])), None)
    return Conversation((row["scene_id"],), [(row["question"].strip(), first_answer)])


def _parse_chat(row: _Chat, path: Path) -> Conversation:
    video = row["video"]
    messages = row["conversations"]
    speakers = [message["from"] for message in messages]
    if speakers != ["human", "gpt"] * (len(messages) // 2):
        raise InputError(f"In {path}, a conversation about {video} does not alternate between human and gpt.")
    texts = [re.sub(r"<(image|video)>", "", message["value"]).strip() for message in messages]
    media_paths = f"{row.get('data_source', '.')}/{video}", video, video.removeprefix("scannet/")
    return Conversation(media_paths, list(zip(texts[::2], texts[1::2], strict=True)))


def _parse_document(record: _DocumentRecord) -> Document:
    images = [
        (image["matched_text_index"], image["image_name"])
        for image in record["image_info"][:MAX_DOCUMENT_IMAGES]
    ]
    return Document(record["text_list"], sorted(images, key=lambda image: image[0]))
