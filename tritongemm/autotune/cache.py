"""The tune cache on disk: a JSON file for each model of GPU. docs/tuning.md gives the format."""

import contextlib
import functools
import json
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import triton
from filelock import FileLock

from tritongemm.core.hardware import Gpu
from tritongemm.core.tile_config import TileConfig, parse_tile

FORMAT_VERSION = 1
SHIPPED_FOLDER = Path(__file__).parent / "tables"
_LOCK_SECONDS = 10


class Entry(NamedTuple):
    tile: TileConfig
    full: bool  # the whole space was timed, not just the model's best few
    microseconds: float | None = None


class _Snapshot(NamedTuple):
    stamp: object  # changes when the file does
    entries: dict[str, Any]


class _DamagedError(ValueError):
    """The file is no tune cache of any version."""


def _parse(content: bytes) -> dict[str, Any]:
    """Entries stay as they are written, so that a merge keeps those that it cannot read."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise _DamagedError(f"it is not JSON ({error})") from None
    match document:
        case {"version": int(version)} if version > FORMAT_VERSION:
            raise OSError(f"it has format version {version}, which needs a later tritongemm")
        case {"version": 1, "tiles": dict(entries)}:
            return entries
    raise _DamagedError('it lacks "version" or "tiles"')


def _format(entries: Mapping[str, Any]) -> str:
    # Shorter keys first puts sizes in their numerical order.
    keys = sorted(entries, key=lambda key: (key.rpartition(" ")[0], len(key), key))
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(entries[key])}" for key in keys)
    return f'{{"version": {FORMAT_VERSION}, "tiles": {{\n{lines}\n}}}}\n'


def _entry(written: Any) -> Entry:
    match written:
        case {"tile": str(text)}:
            return Entry(parse_tile(text), written.get("search") == "full")
    raise ValueError('it has no "tile"')


class TileFile:
    """One file of the cache. Whatever is wrong with it gives one warning, and reads as a miss."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._snapshot = _Snapshot(None, {})
        self._warned: dict[str | None, object] = {}

    def _warn_once(self, message: str, key: str | None = None) -> None:
        if self._warned.setdefault(key, token := object()) is token:
            warnings.warn(f"tritongemm: {self.path}: {message}", RuntimeWarning, stacklevel=2)

    def _entries(self) -> dict[str, Any]:
        """Read again whenever the file has changed, so that processes learn from each other."""
        try:
            status = self.path.stat()
            stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
            if stamp != self._snapshot.stamp:
                self._snapshot = _Snapshot(stamp, _parse(self.path.read_bytes()))
            return self._snapshot.entries
        except (FileNotFoundError, NotADirectoryError):
            pass
        except _DamagedError as error:
            self._warn_once(f"ignored, and renamed when next written: {error}")
        except OSError as error:
            self._warn_once(f"ignored: {error}")
        return {}

    def get(self, key: str, broken_rules: Callable[[TileConfig], Iterable[str]]) -> Entry | None:
        if key not in (entries := self._entries()):
            return None
        try:
            entry = _entry(entries[key])
            fault = "; ".join(broken_rules(entry.tile))
        except ValueError as error:
            fault = str(error)
        if fault:
            self._warn_once(f"the entry for {key!r} is ignored: {fault}", key)
            return None
        return entry

    def merge(self, new: Mapping[str, Entry]) -> None:
        """Add to what the file holds now. Readers take no lock, and never see half a file."""
        path = self.path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock", timeout=_LOCK_SECONDS):
            entries: dict[str, Any] = {}
            try:
                entries = _parse(path.read_bytes())
            except FileNotFoundError:
                pass
            except _DamagedError:
                path.rename(f"{path}.{time.time_ns()}.damaged")
            for key, entry in new.items():
                if entry.full or not self._has_full_search(key, entries):
                    entries[key] = {
                        "tile": str(entry.tile),
                        "search": "full" if entry.full else "auto",
                        "microseconds": entry.microseconds and round(entry.microseconds, 1),
                        "triton": triton.__version__,
                    }
            (draft := Path(f"{path}.draft")).write_text(_format(entries))
            draft.replace(path)

    def _has_full_search(self, key: str, entries: Mapping[str, Any]) -> bool:
        """Whether the file has a full search's entry, as another process may have added."""
        with contextlib.suppress(ValueError):
            return key not in self._warned and _entry(entries.get(key)).full
        return False

    def merge_or_warn(self, new: Mapping[str, Entry]) -> None:
        try:
            self.merge(new)
        except (OSError, NotImplementedError) as error:  # some file systems have no locks
            self._warn_once(
                f"not written, so tuning lasts for this process only: {error}. "
                "TRITONGEMM_CACHE_DIR chooses another folder"
            )


_file_at = functools.cache(TileFile)


def tile_file(folder: Path, gpu: Gpu) -> TileFile:
    return _file_at(folder / f"{gpu.name}-{gpu.sm_count}.json")


def user_folder() -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tritongemm")
    return Path(os.path.expanduser(os.environ.get("TRITONGEMM_CACHE_DIR") or default))
