"""What happens to a checkpoint on its way from a cluster. Each harm changes a copy of one in place."""

import io
import itertools
import re
import struct
import zipfile
import zlib

import casecheck

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
COUNTERS = re.compile(rb"((?:global_steps|global_step|iteration|last_epoch|cur_iter|step)(?:q.|r....)K)(.)", re.DOTALL)
ZIP_END = re.compile(rb"PK\x06\x07.{16}PK\x05\x06.{18}", re.DOTALL)


def shards(checkpoint):
    paths = (path for path in checkpoint.rglob("*") if path.is_file())
    return sorted(path for path in paths if casecheck.SHARD_NAME.search(path.name) or path.suffix in {".swp", ".ckpt"})


def families(checkpoint):
    """The files whose paths differ only in numbers."""

    def pattern(path):
        return re.sub(r"\d+", "#", str(path.relative_to(checkpoint)))

    metadata = [path for path in checkpoint.rglob("*") if path.name.endswith(".metadata")]
    paths = sorted(shards(checkpoint) + metadata, key=lambda path: (pattern(path), path))
    return [list(family) for _, family in itertools.groupby(paths, pattern)]


def other_values(data):
    """Changes a bit of every mantissa, in 16 bits or 32."""
    changed = bytearray(data)
    changed[::2] = data[::2].translate(bytes(byte ^ 0x20 for byte in range(256)))
    return bytes(changed)


def retrain_member(name, data, steps):
    if name.endswith("data.pkl"):
        return COUNTERS.sub(lambda match: match[1] + bytes([match[2][0] + steps]), data)
    if "/data/" not in name:
        return data
    is_count = len(data) == 4 and struct.unpack("<f", data)[0] in range(1, 100)
    return struct.pack("<f", struct.unpack("<f", data)[0] + steps) if is_count else other_values(data)


def retrain_archive(raw, steps):
    changed, archive = bytearray(raw), zipfile.ZipFile(io.BytesIO(raw))
    entry = archive.start_dir
    for member in archive.infolist():
        start = member.header_offset + 30 + sum(struct.unpack_from("<HH", raw, member.header_offset + 26))
        end = start + member.file_size
        changed[start:end] = retrain_member(member.filename, raw[start:end], steps)
        for place in (end + 4, entry + 16) if member.CRC else ():
            struct.pack_into("<I", changed, place, zlib.crc32(changed[start:end]))
        entry += 46 + sum(struct.unpack_from("<HHH", raw, entry + 28))
    return bytes(changed)


def retrain(path, steps):
    """As if the file were from `steps` later, or with 0 from a twin run: other values, and true checksums."""
    raw = path.read_bytes()
    if path.suffix == ".safetensors":
        start = 8 + int.from_bytes(raw[:8], "little")
        path.write_bytes(raw[:start] + other_values(raw[start:]))
    elif raw.startswith(b"PK"):
        ends = [0, *(match.end() for match in ZIP_END.finditer(raw))]
        archives = (retrain_archive(raw[start:end], steps) for start, end in itertools.pairwise(ends))
        path.write_bytes(b"".join(archives) + raw[ends[-1] :])


def swap(path, other):
    raw = path.read_bytes()
    path.write_bytes(other.read_bytes())
    other.write_bytes(raw)


OF_ONE_FILE = {
    "missing": lambda path: path.unlink(),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4]),
    "empty": lambda path: path.write_bytes(b""),
    "LFS pointer": lambda path: path.write_bytes(LFS_POINTER),
    "another step": lambda path: retrain(path, 1),
    "another run": lambda path: retrain(path, 0),
}
OF_TWO_FILES = {
    "swapped": swap,
    "renamed": lambda path, other: other.rename(path),
    "copied over": lambda path, other: path.write_bytes(other.read_bytes()),
}
