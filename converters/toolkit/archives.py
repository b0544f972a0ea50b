"""Zips and tars, whole or cut into parts: finding them, listing them and reading one member."""

import bz2
import gzip
import hashlib
import io
import lzma
import os
import re
import struct
import tarfile
import zipfile
import zlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import IO, Any, NamedTuple, Self

from hwdata.contract.errors import NotDownloadedError, UnsupportedError
from hwdata.contract.names import natural_key

ARCHIVE = re.compile(
    r"(?P<whole>(?P<stem>.+?)\.(?:zip|tgz|tar(?:\.gz|\.bz2|\.xz)?))(?:\.?(?:part[-_]?)?(?P<part>[0-9]+|[a-f][a-z]))?",
    re.IGNORECASE,
)
DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError, struct.error)
CHUNK = 2**20

_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_LOCAL_HEADER = struct.Struct("<26xHH")


def group_parts(names: Iterable[str]) -> dict[str, list[str]]:
    """Each archive's name without a part's suffix, and its files in order. A whole file wins over its parts."""
    groups = defaultdict(list)
    for name in sorted(names, key=natural_key):
        if match := ARCHIVE.fullmatch(name):
            groups[match["whole"]].append(name)
    return {whole: [whole] if whole in parts else parts for whole, parts in groups.items()}


def check_no_part_missing(parts: Sequence[str]) -> None:
    suffixes = [match["part"].lower() for name in parts if (match := ARCHIVE.fullmatch(name)) and match["part"]]
    numbers = [int(text) if text.isdigit() else 26 * (ord(text[0]) - 97) + ord(text[1]) - 97 for text in suffixes]
    first = int(bool(numbers) and numbers[0] == 1 and suffixes[0].isdigit())
    for expected, (number, name) in enumerate(zip(numbers, parts, strict=False), first):
        if number != expected:
            raise NotDownloadedError(f"the part before {name} is missing; download it.")


class Joined(io.RawIOBase):
    """Several files, or a range of them, read as one.

    Attributes:
        digests: With `hashed`, each file's SHA-256 so far. They hold only if it is read straight through.
    """

    def __init__(
        self, paths: Sequence[str], sizes: Sequence[int], start: int = 0, size: int | None = None, hashed: bool = False
    ) -> None:
        self._paths, self._starts, self._start = paths, [0, *accumulate(sizes)], start
        self._end, self._at = self._starts[-1] if size is None else start + size, start
        self._open: tuple[int, io.FileIO] | None = None
        self.digests = [hashlib.sha256() for _ in paths] if hashed else []

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(self._start, (self._start, self._at, self._end)[whence] + offset)
        return self._at - self._start

    def readinto(self, buffer: Any) -> int:
        part = bisect_right(self._starts, self._at) - 1
        if self._at >= self._end or part == len(self._paths):
            return 0
        if not self._open or self._open[0] != part:
            self._let_go()
            self._open = part, io.FileIO(self._paths[part])
        window = memoryview(buffer)[: min(self._end, self._starts[part + 1]) - self._at]
        self._open[1].seek(self._at - self._starts[part])
        count = self._open[1].readinto(window)
        if not count:
            raise EOFError("it has shrunk since it was listed")
        if self.digests:
            self.digests[part].update(window[:count])
        self._at += count
        return count

    def _let_go(self) -> None:
        if self._open:
            self._open[1].close()
            self._open = None

    def close(self) -> None:
        self._let_go()
        super().close()


class Member(NamedTuple):
    """One file of an archive.

    Attributes:
        offset: Where its bytes begin in a plain tar, or its header in a zip.
        method, packed, crc: A zip's compression method, compressed size and CRC-32.
        stream: In a compressed tar, its bytes; they are gone once the next member is asked for.
        link: For a hard link, the earlier member that has its bytes.
    """

    name: str
    size: int
    offset: int
    method: int | None = None
    packed: int | None = None
    crc: int | None = None
    stream: IO[bytes] | None = None
    link: str | None = None


class _Header(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        """`tarfile` takes a cut or garbled header for the end of the archive; only a block of zeros is."""
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from error


def decompressor(head: bytes) -> Callable[..., Any] | None:
    """What opens a compressed tar that begins with these bytes."""
    return next((opener for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), None)


def zip_members(file: IO[bytes]) -> Iterator[Member]:
    with zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            if info.flag_bits & 1:
                raise UnsupportedError("it is encrypted; unpack it with its password.")
            if not info.is_dir():
                name = info.filename.replace("\\", "/")
                yield Member(name, info.file_size, info.header_offset, info.compress_type, info.compress_size, info.CRC)


def tar_members(file: IO[bytes], opener: Callable[..., Any] | None) -> Iterator[Member]:
    """Files and hard links. A compressed tar is read straight through, to its last byte."""
    source = opener(file) if opener else file
    with tarfile.TarFile(fileobj=source, tarinfo=_Header) as tar:
        while info := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]
            if info.islnk():
                yield Member(info.name, 0, 0, link=info.linkname)
            elif info.issparse() and not opener:
                raise UnsupportedError(f"its member {info.name} is a sparse file; unpack it.")
            elif info.isfile():
                yield Member(info.name, info.size, info.offset_data, stream=tar.extractfile(info) if opener else None)
    while opener and (source.read(CHUNK) or file.read(CHUNK)):  # The checksum comes last.
        pass


def open_zip_member(file: IO[bytes], member: Member) -> IO[bytes]:
    """Open it from its listing alone, so that no worker has to hold a zip's directory. Its CRC is checked."""
    file.seek(member.offset)
    file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), os.SEEK_CUR)
    info = zipfile.ZipInfo(member.name)
    info.compress_type, info.compress_size = member.method or 0, member.packed or 0
    info.file_size, info.CRC = member.size, member.crc or 0
    return zipfile.ZipExtFile(file, "r", info, None, True)  # type: ignore[call-overload,return-value,unused-ignore]
