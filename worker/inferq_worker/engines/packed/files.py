"""Packed weights kept on disk and mapped, so that a model starts without packing them and replicas share them."""

import hashlib
import logging
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING

from platformdirs import user_cache_path

from inferq_shared.errors import describe

if TYPE_CHECKING:
    from inferq_worker.engines.kernels.packing import PackedWeights

log = logging.getLogger(__name__)

_UNUSED_S = 14 * 24 * 3600
# The database may be on the same disk. This much of it stays free, or a fifth of a small one.
_FREE_BYTES = 20 * 2**30


class PackedFiles:
    def __init__(self, weights_id: str | None) -> None:
        """Without an id, weights stay in memory."""
        self._weights_id = weights_id
        self._saving = True

    def get(self, name: str, make: Callable[[], "PackedWeights"]) -> "PackedWeights":
        from inferq_worker.engines.kernels.packing import PackedWeights

        if not self._weights_id:
            return make()
        path = self._folder / f"{name}.pt"
        try:
            return PackedWeights.mapped(path)
        except FileNotFoundError:
            pass
        except Exception as error:
            log.warning("%s cannot be read, and is made again: %s", path, describe(error))
            with suppress(OSError):
                path.unlink()
        packed = make()
        if self._saving:
            try:
                _save(packed, path)
                return PackedWeights.mapped(path)
            except (OSError, RuntimeError) as error:
                log.warning("Packed weights are not kept in %s, so loading is slower: %s", path.parent, describe(error))
                self._saving = False
        return packed

    @cached_property
    def _folder(self) -> Path:
        from inferq_worker.engines.kernels.packing import FORMAT

        # The code decides what a checkpoint's weights become.
        sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
        model, code = _digest(self._weights_id, FORMAT), _digest(sources, version("transformers"))
        folder = user_cache_path("inferq") / "weights" / f"{model}-{code}"
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.utime(folder)
            # A worker that has mapped a deleted file keeps it.
            for other in folder.parent.iterdir():
                if other != folder and (
                    other.name.startswith(model) or other.stat().st_mtime < time.time() - _UNUSED_S
                ):
                    shutil.rmtree(other)
        return folder


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _save(packed: "PackedWeights", path: Path) -> None:
    disk = shutil.disk_usage(path.parent)
    if disk.free - packed.arrays.panels.nbytes < min(_FREE_BYTES, disk.total // 5):
        raise OSError("the disk has too little room")
    with NamedTemporaryFile(dir=path.parent) as file:
        packed.save(file)
        file.flush()
        # A power cut must not leave a whole-looking file of zeros.
        os.fsync(file.fileno())
        # Of replicas that start together, all then map the first one's file.
        with suppress(FileExistsError):
            os.link(file.name, path)
