"""The record that is committed with a step: all that resuming needs besides the job.

    header      the magic, the version, the `over` flag, and the sizes of what follows
    outline     the optimizer as the script built it
    snapshot    random state and tracked objects, as they were when the step was called
    epilogue    what may still change after the step: groups, schedulers and gradient scalers
    two slots   newer epilogues, each after its checksum, sequence number and size

Integers are little-endian, and each part is a `_tree`. Only the flag and the slots are written
after the commit. The slots take turns, so a kill or a concurrent reader spoils at most the newer.
"""

import struct
import zlib
from dataclasses import dataclass
from typing import Any

from . import _tree
from ._errors import InvalidArgumentError

VERSION = 1
_MAGIC = b"gradd.py"
_HEADER = struct.Struct("<8sIB3xQQQQ")
_OVER_AT = 12
_CHECKSUM = struct.Struct("<I")
_SLOT = struct.Struct("<QI")
_SLOT_HEADER = _CHECKSUM.size + _SLOT.size
_SPARE_BYTES = 2048


@dataclass(frozen=True)
class Record:
    outline: dict[str, Any]
    snapshot: dict[str, Any] | None  # None if nothing was tracked
    epilogue: dict[str, Any]
    over: bool  # whether the next forward or backward pass had begun


def pack(outline: bytes, snapshot: bytes, epilogue: bytes, *, over: bool) -> bytes:
    slot = 2 * len(epilogue) + _SPARE_BYTES
    header = _HEADER.pack(_MAGIC, VERSION, over, len(outline), len(snapshot), len(epilogue), slot)
    return b"".join([header, outline, snapshot, epilogue, bytes(2 * slot)])


def _slots(record: memoryview) -> list[memoryview]:
    size = _HEADER.unpack_from(record)[-1]
    start = len(record) - 2 * size
    return [record[start : start + size], record[start + size :]]


def _read_slot(slot: memoryview) -> tuple[int, memoryview]:
    """Its sequence number, which is 0 unless it is whole, and its epilogue."""
    sequence, size = _SLOT.unpack_from(slot, _CHECKSUM.size)
    covered = slot[_CHECKSUM.size : _SLOT_HEADER + size]
    whole = zlib.crc32(covered) == _CHECKSUM.unpack_from(slot)[0]
    return sequence if whole else 0, covered[_SLOT.size :]


def amend(record: memoryview, epilogue: bytes) -> bool:
    """Replace the epilogue in place, if there is room."""
    slots = _slots(record)
    sequences = [_read_slot(slot)[0] for slot in slots]
    older = slots[sequences.index(min(sequences))]
    if _SLOT_HEADER + len(epilogue) > len(older):
        return False
    covered = _SLOT.pack(max(sequences) + 1, len(epilogue)) + epilogue
    older[: _CHECKSUM.size + len(covered)] = _CHECKSUM.pack(zlib.crc32(covered)) + covered
    return True


def mark_over(record: memoryview) -> None:
    record[_OVER_AT] = 1


def is_ours(data: bytes) -> bool:
    return data.startswith(_MAGIC)


def unpack(data: bytes) -> Record:
    try:
        magic, version, over, *sizes, slot_size = _HEADER.unpack_from(data)
        if magic == _MAGIC and version > VERSION:
            raise InvalidArgumentError(
                f"its record has format {version}, and this gradd reads format {VERSION}"
            )
        if magic != _MAGIC or len(data) != _HEADER.size + sum(sizes) + 2 * slot_size:
            raise ValueError("its header is wrong")
        parts, start = [], _HEADER.size
        for size in sizes:
            parts.append(data[start : start + size])
            start += size
        outline, snapshot, epilogue = parts
        sequence, newest = max(map(_read_slot, _slots(memoryview(data))), key=lambda it: it[0])
        return Record(
            _tree.decode(outline),
            _tree.decode(snapshot) if snapshot else None,
            _tree.decode(bytes(newest) if sequence else epilogue),
            bool(over),
        )
    except InvalidArgumentError:
        raise
    except (ValueError, struct.error) as cause:
        raise InvalidArgumentError(f"its record is damaged ({cause})") from None
