"""Model repositories on the Hugging Face hub, which are written `hf://OWNER/NAME[@REVISION]`."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from infra.storage.paths import reject_credentials
from prospect.errors import InputError, ProspectError

HUB_PREFIX = "hf://"
HUB_ID_PATTERN = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w./-]*))?", re.ASCII)


@dataclass(frozen=True)
class HubModel:
    """A repository, and a commit, tag or branch in it. No `revision` means the main branch."""

    repository: str
    revision: str | None = None

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse `hf://OWNER/NAME[@REVISION]`, or raise `InputError`."""
        reject_credentials(text)
        match = HUB_ID_PATTERN.fullmatch(text.removeprefix(HUB_PREFIX))
        if not match:
            raise InputError(f"{text!r} is not of the form hf://OWNER/NAME or hf://OWNER/NAME@REVISION.")
        return cls(match[1], match[2])

    def __str__(self) -> str:
        return HUB_PREFIX + self.repository + (f"@{self.revision}" if self.revision else "")

    def download_files(self, file_names: Collection[str]) -> tuple[Self, Path]:
        """Download those of `file_names` that exist. Returns this model at its commit, and the directory."""
        import huggingface_hub

        with _translate_errors(f"Cannot download {self}"):
            snapshot = huggingface_hub.snapshot_download(
                self.repository, revision=self.revision, allow_patterns=list(file_names)
            )
        directory = Path(snapshot)  # The hub's cache names a snapshot's directory by its commit.
        return replace(self, revision=directory.name), directory

    def read_model_card(self) -> str:
        """Return the repository's README.md. Raises `ProspectError` if it is missing or unavailable."""
        import huggingface_hub

        with _translate_errors(f"Cannot download the model card of {self}"):
            path = huggingface_hub.hf_hub_download(self.repository, "README.md", revision=self.revision)
            return Path(path).read_text(encoding="utf-8")

    def upload_files(self, files: Mapping[str, Path], obsolete_names: Collection[str], public: bool) -> Self:
        """Add `files`, by name, and delete `obsolete_names` in one commit. Returns this model at that commit.

        Creates a missing repository. Raises `InputError` if an existing one's visibility is not `public`.
        """
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

        api = HfApi()
        with _translate_errors(f"Cannot upload to {self}"):
            api.create_repo(self.repository, private=not public, exist_ok=True)
            repository_info = api.model_info(self.repository)
            self._require_visibility(not repository_info.private, public)
            existing_names = {file.rfilename for file in repository_info.siblings or []}
            additions = [CommitOperationAdd(name, path) for name, path in files.items()]
            deletions = [CommitOperationDelete(name) for name in obsolete_names if name in existing_names]
            commit = api.create_commit(
                self.repository, [*additions, *deletions], commit_message="Upload a checkpoint"
            )
        return replace(self, revision=commit.oid)

    def _require_visibility(self, is_public: bool, expected_public: bool) -> None:
        if is_public and not expected_public:
            raise InputError(f"{self} is a public repository. Pass --public, or choose another name.")
        if expected_public and not is_public:
            raise InputError(
                f"{self} is a private repository, and making it public would expose its earlier commits. "
                "Change its visibility on the hub, or remove --public."
            )


@contextmanager
def _translate_errors(summary: str) -> Iterator[None]:
    """Convert an invalid or rejected request to `InputError`, and any other failure to `ProspectError`."""
    try:
        yield
    except ProspectError:
        raise
    except Exception as error:  # The hub's errors and its HTTP client's share no other base.
        status_code = getattr(getattr(error, "response", None), "status_code", None)
        if status_code in (401, 403, 404):
            raise InputError(
                f"{summary}: the hub returned status {status_code}. Check the name and the revision, "
                "and give access with `hf auth login` or HF_TOKEN."
            ) from None
        error_class = InputError if isinstance(error, ValueError) else ProspectError
        raise error_class(f"{summary}: {' '.join(str(error).split()) or type(error).__name__}") from None
