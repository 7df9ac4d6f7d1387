"""The disk tier alone: its format, its cap, and files that are not what their names say."""

import hashlib
import os
import struct
import zlib

import pytest

from tokenwire.errors import SetupError
from tokenwire_backend.cache.disk import DiskCache

IDENTITY, OTHER = "ab" * 32, "cd" * 32
DATA = bytes(range(256)) * 31
SIZE_ON_DISK = 8192


def key(number):
    return bytes([number]) * 32


def read(disk, number, identity=IDENTITY, size=None):
    out = bytearray(size or len(DATA))
    return bytes(out) if disk.read_into(identity, key(number), memoryview(out)) else None


def files(folder):
    return sorted(folder.glob("blocks-v1/*/*/*"))


def test_a_file_written_by_the_manual_is_read(tmp_path):
    name = hashlib.sha256(IDENTITY.encode() + key(1)).digest()
    path = tmp_path / "blocks-v1" / IDENTITY[:16] / name.hex()[:2] / name.hex()
    path.parent.mkdir(parents=True)
    content = b"TWKV" + struct.pack("<I", 1) + name + struct.pack("<QI", len(DATA), zlib.crc32(DATA)) + bytes(12) + DATA
    path.write_bytes(content)
    disk = DiskCache(str(tmp_path), 1 << 20)
    assert read(disk, 1) == DATA and disk.used_bytes == SIZE_ON_DISK
    assert read(disk, 2) is None and read(disk, 1, OTHER) is None and disk.failures == 0
    path.unlink()
    disk.write(IDENTITY, key(1), DATA)
    assert path.read_bytes() == content


DAMAGE = {
    "empty": lambda own, other: b"",
    "torn": lambda own, other: own[:-100],
    "longer": lambda own, other: own + b"x",
    "zeros at the end": lambda own, other: own[:-512] + bytes(512),
    "one bit": lambda own, other: own[:999] + bytes([own[999] ^ 1]) + own[1000:],
    "a later version": lambda own, other: own[:4] + b"\2" + own[5:],
    "another entry's": lambda own, other: other,
    "foreign": lambda own, other: b"PK" * (len(own) // 2),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_miss_and_is_written_again(tmp_path, damage):
    disk = DiskCache(str(tmp_path), 1 << 20)
    disk.write(IDENTITY, key(1), DATA)
    (own,) = files(tmp_path)
    disk.write(OTHER, key(1), DATA[::-1])
    (other,) = set(files(tmp_path)) - {own}
    own.write_bytes(DAMAGE[damage](own.read_bytes(), other.read_bytes()))
    assert read(disk, 1) is None and disk.failures == 1
    disk.write(IDENTITY, key(1), DATA)
    assert read(disk, 1) == DATA


def test_backends_that_share_a_folder_share_its_cap_and_evict_the_least_recently_used(tmp_path):
    disks = [DiskCache(str(tmp_path), 20 * SIZE_ON_DISK) for _ in range(2)]
    for number in range(100):
        disks[number % 2].write(IDENTITY, key(number), DATA)
        disks[0].touch(IDENTITY, [key(number), key(0)])
        assert len(files(tmp_path)) <= 20
    assert [number for number in range(100) if read(disks[1], number)][:1] == [0]
    assert all(read(disks[0], number) for number in range(85, 100))
    DiskCache(str(tmp_path), 3 * SIZE_ON_DISK)
    assert [number for number in range(100) if read(disks[0], number)] == [0, 98, 99]


def test_nothing_is_open_to_other_users_and_nothing_else_in_the_folder_is_touched(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "blocks-v1").mkdir(0o777)
    previous = os.umask(0)
    try:
        disk = DiskCache(str(tmp_path), SIZE_ON_DISK)
        for number in range(3):
            disk.write(IDENTITY, key(number), DATA)
    finally:
        os.umask(previous)
    assert len(files(tmp_path)) == 1
    assert not any(path.stat().st_mode & 0o077 for path in [tmp_path / "blocks-v1", *tmp_path.glob("blocks-v1/**/*")])
    disk.clear(IDENTITY)
    assert not files(tmp_path) and (tmp_path / "notes.txt").read_text() == "mine"


def test_a_folder_that_cannot_be_used_is_named_at_start_up(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match=r"--kv-cache-dir .*file cannot be used"):
        DiskCache(str(tmp_path / "file"), 1)
    (tmp_path / "blocks-v1").symlink_to(tmp_path)
    with pytest.raises(SetupError, match="not trusted"):
        DiskCache(str(tmp_path), 1)
