"""Storing equal data once in a `.pte` file, where both a kernel and a delegate read it.

Such a file is a flatbuffer followed by *segments* of data. A kernel's constants lie together in one segment, and each
of a delegate's weights has a segment of its own. ExecuTorch merges equal data within either kind, but not between them.
The runtime finds a segment by its offset and size alone, so a weight's segment may lie inside that of the constants.
"""

import struct
from typing import Any

_LEAST_BYTES = 1024  # smaller data is not worth the comparison
_ALIGNMENT = 128  # of a segment
_HEADER = struct.Struct("<8x4sIQQQ")  # its name and length, the flatbuffer's size, and the segments' start and size
_OFFSET_FIELD = 4  # where a segment's table of fields lists its offset


def merged(file: bytes) -> bytes:
    """Return the file without the delegates' weights that a constant repeats, such as a head with a tied table."""
    # ExecuTorch has no public names for its reader, and for the call that makes it ready.
    from executorch.exir._serialize._flatbuffer_program import _patch_generated_flatbuffer_aliases
    from executorch.exir._serialize.generated.executorch_flatbuffer.Program import Program

    _patch_generated_flatbuffer_aliases()
    name, length, program_size, start, _ = _HEADER.unpack_from(file)
    if name != b"eh00":  # it has no segments
        return file
    head, data = bytearray(file[:start]), memoryview(file)[start:]
    program = Program.GetRootAs(head)
    if not (twins := _twins(program, data)):
        return file
    segments = [program.Segments(index) for index in range(program.SegmentsLength())]
    pieces, offsets, end = list[bytes | memoryview](), dict[int, int](), 0
    for index, segment in enumerate(segments):
        if index not in twins:
            offsets[index] = end + -end % _ALIGNMENT
            pieces += [bytes(offsets[index] - end), data[segment.Offset() : segment.Offset() + segment.Size()]]
            end = offsets[index] + segment.Size()
    constants = offsets[program.ConstantSegment().SegmentIndex()]
    offsets |= {index: constants + place for index, place in twins.items()}
    for index, segment in enumerate(segments):
        if offsets[index] != segment.Offset():  # only the first segment lacks the field, and it stays at 0
            struct.pack_into("<Q", head, segment._tab.Pos + segment._tab.Offset(_OFFSET_FIELD), offsets[index])
    head[8 : _HEADER.size] = _HEADER.pack(name, length, program_size, start, end)[8:]
    return b"".join([head, *pieces])


def _twins(program: Any, data: memoryview) -> dict[int, int]:
    """Return, by the index of each weight's segment that a constant repeats, the place of that constant."""
    listed = program.ConstantSegment()
    if listed is None or not listed.OffsetsLength():
        return {}
    segment = program.Segments(listed.SegmentIndex())
    constants = data[segment.Offset() : segment.Offset() + segment.Size()]
    starts = sorted({listed.Offsets(index) for index in range(listed.OffsetsLength())})
    spans = [
        span for span in zip(starts, [*starts[1:], len(constants)], strict=True) if span[1] - span[0] >= _LEAST_BYTES
    ]
    twins = {}
    for index in {program.NamedData(entry).SegmentIndex() for entry in range(program.NamedDataLength())}:
        offset, size = program.Segments(index).Offset(), program.Segments(index).Size()
        for start, stop in spans:
            if (
                0 <= stop - start - size < _ALIGNMENT
                and constants[start : start + size] == data[offset : offset + size]
            ):
                twins[index] = start
    return twins
