"""Writers of the binary files in a HOT3D download, from the VRS and glTF specifications."""

import json
import struct

import numpy as np

_CONFIGURATION, _DATA = 2, 3


def _tags(tags):
    texts = [text.encode() for pair in tags.items() for text in pair]
    return struct.pack("<I", len(tags)) + b"".join(struct.pack("<I", len(text)) + text for text in texts)


def _layout(fields):
    """The description and the bytes of a block of integers, or of one string."""
    if "mode" in fields:
        piece, text = {"name": "mode", "type": "DataPieceString", "index": 0}, fields["mode"].encode()
        return json.dumps({"data_layout": [piece]}), struct.pack("<II", 0, len(text)) + text
    pieces = [{"name": name, "type": "DataPieceValue<int64_t>", "offset": 8 * i} for i, name in enumerate(fields)]
    return json.dumps({"data_layout": pieces}), struct.pack(f"<{len(fields)}q", *fields.values())


def vrs(streams, image="jpg"):
    """`streams` is `{id: (configuration, [(time in ns, fields, image bytes), ...])}`. The index comes first."""
    ids = {name: tuple(map(int, name.split("-"))) for name in sorted(streams, key=lambda name: (len(name), name))}
    description, records = struct.pack("<I", len(ids)), []
    for name, stream in ids.items():
        configuration, rows = streams[name]
        tags = {"RF:Configuration:1": "data_layout", "DL:Configuration:1:0": _layout(configuration)[0]}
        tags["RF:Data:1"] = f"data_layout/size={8 * len(rows[0][1])}" + (f"+image/{image}" if rows[0][2] else "")
        tags["DL:Data:1:0"] = _layout(rows[0][1])[0]
        description += struct.pack("<iH", *stream) + _tags({}) + _tags(tags)
        records.append((0.0, stream, _CONFIGURATION, _layout(configuration)[1]))
        records += [(time / 1e9, stream, _DATA, _layout(fields)[1] + data) for time, fields, data in rows]
    records.sort()
    index = struct.pack("<I", len(ids)) + b"".join(struct.pack("<iH", *stream) for stream in ids.values())
    index += struct.pack("<I", len(records))
    index += b"".join(struct.pack("<dIBiH", time, 32 + len(data), kind, *at) for time, at, kind, data in records)
    chunks = []
    for time, (device, number), kind, data in [
        (0, (2, 0), 0, description + _tags({})),
        (0, (1, 0), 0, index),
        *records,
    ]:
        before, version = len(chunks[-1]) if chunks else 0, 1 if kind else 2
        header = struct.pack("<IIiIdHBBI", 32 + len(data), before, device, version, time, number, kind or _DATA, 0, 0)
        chunks.append(header + data)
    offsets = 80 + len(chunks[0]), 80, 80 + len(chunks[0]) + len(chunks[1])
    return struct.pack("<8sQIIqqq24x8s", b"VisionRe", 1, 80, 32, *offsets, b"cordVRS2") + b"".join(chunks)


def glb(vertices, faces, uv, jpeg):
    """Millimetres in an interleaved buffer, under a parent that shifts and a node that turns and scales."""
    shift = np.array([0.004, -0.02, 0.01])
    x, y, z = (vertices - shift).T * 1000
    stored = np.column_stack([y, -x, z, uv]).astype("<f4")
    blocks = [stored.tobytes(), faces.astype("<u4").tobytes(), jpeg]
    starts = np.cumsum([0, *map(len, blocks)]).tolist()
    views = [{"buffer": 0, "byteOffset": at, "byteLength": len(b)} for at, b in zip(starts, blocks, strict=False)]
    floats = {"bufferView": 0, "componentType": 5126, "count": len(vertices)}
    document = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [
            {"children": [1], "translation": shift.tolist()},
            {"mesh": 0, "scale": [0.001] * 3, "rotation": [0, 0, 0.5**0.5, 0.5**0.5]},
        ],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0, "TEXCOORD_0": 1}, "indices": 2, "material": 0}]}],
        "materials": [{"pbrMetallicRoughness": {"baseColorTexture": {"index": 0}}}],
        "textures": [{"source": 0}],
        "images": [{"bufferView": 2, "mimeType": "image/jpeg"}],
        "accessors": [
            floats | {"type": "VEC3"},
            floats | {"type": "VEC2", "byteOffset": 12},
            {"bufferView": 1, "componentType": 5125, "count": faces.size, "type": "SCALAR"},
        ],
        "bufferViews": [views[0] | {"byteStride": 20}, *views[1:]],
        "buffers": [{"byteLength": starts[-1]}],
    }
    body = b""
    for kind, data, padding in ((b"JSON", json.dumps(document).encode(), b" "), (b"BIN\0", b"".join(blocks), b"\0")):
        data += padding * (-len(data) % 4)
        body += struct.pack("<I", len(data)) + kind + data
    return struct.pack("<4sII", b"glTF", 2, 12 + len(body)) + body
