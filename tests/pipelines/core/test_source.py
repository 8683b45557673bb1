"""The digest of the source files that an output depends on."""

import pytest

from pipelines.core.source import SOURCE_ROOT, hash_source
from pipelines.orchestration.job_registry import JOBS
from pipelines.teacher_cache import directories

PATTERNS_BY_OWNER = {kind: job.SOURCES for kind, job in JOBS.items() if job.SOURCES}
PATTERNS_BY_OWNER["teacher-cache"] = directories.SOURCES


def test_hash_source_pattern_without_match_raises():
    with pytest.raises(FileNotFoundError, match=r"No source file matches 'model/missing/\*\.py'"):
        hash_source(["model/*.py", "model/missing/*.py"])


@pytest.mark.parametrize("owner", PATTERNS_BY_OWNER)
def test_sources_every_pattern_matches_a_file(owner):
    unmatched_patterns = [
        pattern for pattern in PATTERNS_BY_OWNER[owner] if not any(SOURCE_ROOT.glob(pattern))
    ]
    assert unmatched_patterns == []
