"""Reads a GGUF model's metadata and its table of tensors, and checks both against the files' sizes.

The `gguf` package's own reader makes an array for every string, which takes many seconds for a large vocabulary, and
it trusts every count.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from tokenwire._common.gguf.finding import split_files
from tokenwire.errors import SetupError

if TYPE_CHECKING:  # numpy and gguf are imported on use: the frontend's image has neither
    import numpy

_MAX_HEADER_BYTES = 256 << 20
_MAX_ITEMS = 1 << 22  # in one array or table
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


@dataclass(frozen=True)
class GgufTensor:
    path: Path
    name: str
    shape: tuple[int, ...]  # in torch's order, [out, in], which is the reverse of the file's
    type: str  # such as F16 or Q4_K
    offset: int  # in the file
    row_bytes: int

    def read_rows(self, first: int, count: int) -> "numpy.ndarray":
        """uint8 [count, row_bytes]. In a stack of matrices, the rows are numbered through."""
        import numpy

        size = count * self.row_bytes
        data = numpy.fromfile(self.path, numpy.uint8, size, offset=self.offset + first * self.row_bytes)
        if len(data) < size:
            raise SetupError(f"{self.path} was cut short while {self.name} was being read")
        return data.reshape(count, self.row_bytes)

    def read_vector(self) -> "numpy.ndarray":
        """A small tensor of any shape, flat and in fp32."""
        import gguf
        import numpy

        if self.type not in ("F32", "F16", "BF16"):
            raise SetupError(f"{self.name} in {self.path} has the type {self.type}, and must be floats")
        data = self.read_rows(0, math.prod(self.shape[:-1])).ravel()
        return numpy.asarray(gguf.dequantize(data, gguf.GGMLQuantizationType[self.type]))

    def read_indices(self) -> "numpy.ndarray":
        """A table of any shape, flat and in int32."""
        if self.type != "I32":
            raise SetupError(f"{self.name} in {self.path} has the type {self.type}, and must be I32")
        return self.read_rows(0, math.prod(self.shape[:-1])).ravel().view("<i4")


@dataclass(frozen=True)
class GgufHeader:
    path: Path  # of the first file
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]  # of every file

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.metadata.get(key, default)
        if value is not None and not isinstance(value, (int, float) if kind is float else kind):
            self.refuse(key, f"it must be of the type {kind.__name__}")
        return value

    def require(self, key: str, kind: type) -> Any:
        if key not in self.metadata:
            raise SetupError(f"{self.path} lacks {key} in its metadata")
        return self.get(key, kind)

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise SetupError(f"{self.path} sets {key} to {self.metadata.get(key)!r:.80}: {reason}")


def read_header(path: Path) -> GgufHeader:
    """`path` is the model's only file, or its first."""
    paths = split_files(path)
    header = _read_file(paths[0])
    if header.get("split.count", int, 1) > len(paths):
        header.refuse("split.count", "the parts of a split model must keep their names, NAME-00001-of-0000N.gguf")
    for other in paths[1:]:
        for name, tensor in _read_file(other).tensors.items():
            if header.tensors.setdefault(name, tensor) is not tensor:
                raise SetupError(f"{name} is stored twice, in {header.tensors[name].path} and in {other}")
    return header


def _read_file(path: Path) -> GgufHeader:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise SetupError(f"{path} is not a GGUF file. If it is empty or a Git LFS pointer, download it again")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _HeaderParser(path, data).parse()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None


class _HeaderParser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._position = 4
        self._end = min(len(data), _MAX_HEADER_BYTES)
        self._subject = "the first bytes"  # what is being read, for errors

    def parse(self) -> GgufHeader:
        if (version := self._number("I")) not in (2, 3):
            raise SetupError(f"{self._path} has the GGUF version {version}: only little-endian 2 and 3 are read")
        num_tensors, num_keys = self._count(), self._count()
        header = GgufHeader(self._path, {}, {})
        for _ in range(num_keys):
            key = self._name()
            header.metadata[key] = self._value(self._number("I"))
        entries = [self._tensor_entry() for _ in range(num_tensors)]
        if (alignment := header.get("general.alignment", int, 32)) < 1:
            header.refuse("general.alignment", "it must be positive")
        start = -(-self._position // alignment) * alignment
        for name, shape, type_id, offset in entries:
            if name in header.tensors:
                raise SetupError(f"{name} is stored twice in {self._path}")
            header.tensors[name] = self._tensor(name, shape, type_id, start + offset)
        return header

    def _tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name = self._name()
        if not 1 <= (num_dims := self._number("I")) <= 4:
            self._fail(f"it has {num_dims} dimensions")
        return name, self._numbers("Q", num_dims)[::-1], self._number("I"), self._number("Q")

    def _tensor(self, name: str, shape: tuple[int, ...], type_id: int, offset: int) -> GgufTensor:
        import gguf

        if type_id not in gguf.GGML_QUANT_SIZES:
            raise SetupError(f"{name} in {self._path} has the type {type_id}, which the gguf package does not know")
        kind = gguf.GGMLQuantizationType(type_id)
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if shape[-1] % block or not all(shape):
            raise SetupError(f"{name} in {self._path} has the shape {list(shape)}, which {kind.name} cannot hold")
        row_bytes = shape[-1] // block * block_bytes
        if (end := offset + math.prod(shape[:-1]) * row_bytes) > len(self._data):
            raise SetupError(
                f"{name} ends at byte {end} of {self._path}, which has only {len(self._data)}: "
                "the file is cut short, so download it again"
            )
        return GgufTensor(self._path, name, shape, kind.name, offset, row_bytes)

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            import numpy

            number = self._number(self._code(kind))
            return float(str(numpy.float32(number))) if _NUMBERS[kind] == "f" else number  # 1e-5, not 9.9999997e-6
        kind, count = self._number("I"), self._count()
        return (
            [self._string() for _ in range(count)] if kind == _STRING else list(self._numbers(self._code(kind), count))
        )

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            self._fail(f"its type {kind} is not supported")
        return _NUMBERS[kind]

    def _name(self) -> str:
        name = self._string()
        self._subject = ascii(name[:80])
        return name

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _count(self) -> int:
        if (count := int(self._number("Q"))) > _MAX_ITEMS:
            self._fail(f"it counts {count} items, and the limit is {_MAX_ITEMS}")
        return count

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(code)))

    def _take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > self._end:
            limit = "the file's end" if self._end == len(self._data) else f"the limit of {_MAX_HEADER_BYTES >> 20} MiB"
            self._fail(f"it runs past {limit}")
        return self._data[start : self._position]

    def _fail(self, reason: str) -> NoReturn:
        raise SetupError(
            f"cannot read the header of {self._path} at {self._subject}: {reason}. "
            "If it is cut short, download it again"
        )
