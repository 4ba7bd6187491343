"""A container's limits."""

from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def read_limit(*paths: Path) -> list[int]:
    """The numbers in cgroup files, or none where there is no limit, which is written "max" or -1."""
    words = [word for path in paths if path.exists() for word in path.read_text().split()]
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []
