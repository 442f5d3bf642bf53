"""Arrays in files. Nothing here unpickles, so a file cannot run code."""

import contextlib
import io
import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

import tolva
from tolva import _core
from tolva._base.arrays import dtype_named
from tolva._base.errors import InputError
from tolva._base.info import TensorInfo
from tolva._base.text import listing, suggestion
from tolva._runtime.precision import dtype_name

# Whoever asks for one of these expects a file, and not a folder of that name.
_UNWRITTEN_FORMATS = (".csv", ".json", ".pb", ".txt")


def _field(number: int, content: bytes) -> bytes:
    """One length-delimited field of protobuf."""
    size, length = len(content), bytearray()
    while size >= 0x80:
        length.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([number << 3 | 2, *length, size]) + content


def _read_tensor_proto(path: Path) -> Any:
    """The engine reads it, as the one constant of a model that returns it."""
    tensor = path.read_bytes() + _field(8, b"tensor")
    graph = _field(5, tensor) + _field(12, _field(1, b"tensor"))
    try:
        return tolva.Model(_field(7, graph) + _field(8, b"\x10\x01"), tolva.Context(threads=1))()
    except tolva.ModelError as error:
        raise InputError(f"{path} is not an ONNX TensorProto: {error}") from None


def _dtype(name: str) -> np.dtype[Any]:
    name = name.lower()
    with contextlib.suppress(tolva.ConfigError):
        name = dtype_name(name)
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        dtype = dtype_named(name)
        if dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes":
            return dtype
    raise InputError(f"{name!r} is not a type of number, such as float32, float16 or uint8")


def _read_raw(path: Path, info: TensorInfo, stored: str | None) -> NDArray[Any]:
    """The model gives the shape. The file's size may settle one size that it leaves free."""
    if info.shape is None or info.dtype is None or info.dtype.hasobject:
        raise InputError(
            f"{path} is raw, so it needs a numeric tensor of known shape; give --shape, or an .npy"
        )
    dtype = _dtype(stored) if stored else info.dtype
    free = [axis for axis, size in enumerate(info.shape) if not isinstance(size, int) or size < 0]
    if len(free) > 1:
        raise InputError(f"{path} is raw, and {info.name!r} has the shape {info.shape}; fix it with --shape")
    shape = [-1 if axis in free else int(size) for axis, size in enumerate(info.shape)]
    unit, size = abs(math.prod(shape)) * dtype.itemsize, path.stat().st_size
    if size == 0 < unit:
        raise InputError(f"{path} is empty")
    if (unit == 0 or size % unit) if free else size != unit:
        raise InputError(
            f"{path} has {size} bytes, but {info.name!r} as {dtype} {info.shape} takes "
            f"{'a multiple of ' if free else ''}{unit}; if the file holds another type, give --input-dtype"
        )
    array = np.fromfile(path, dtype).reshape(shape)
    return array.astype(info.dtype) if "float" in info.dtype.name and dtype.kind != "c" else array


def _read_numpy(path: Path) -> Any:
    """An array, or for an .npz a dict of them."""
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged, or is not a NumPy file of numbers or text: {error}") from None


def _named_paths(arguments: Sequence[str], stem: str) -> Iterator[tuple[str | None, Path]]:
    for argument in arguments:
        name, separator, rest = argument.partition("=")
        if separator and not os.path.exists(argument):
            yield name, Path(rest)
        elif os.path.isdir(argument):
            numbered = [
                path for path in Path(argument).iterdir() if re.fullmatch(rf"{stem}_\d+\.pb", path.name)
            ]
            if not numbered:
                raise InputError(f"the folder {argument} has no {stem}_0.pb")
            yield from (
                (None, path) for path in sorted(numbered, key=lambda path: (len(path.name), path.name))
            )
        else:
            yield None, Path(argument)


def read_values(
    arguments: Sequence[str], infos: Mapping[str, TensorInfo], stem: str, dtypes: Mapping[str | None, str]
) -> dict[str, Any]:
    """Reads arguments of the form [NAME=]FILE. Those without a name take the names that are left."""
    paths = list(_named_paths(arguments, stem))
    archives: dict[Path, Any] = {
        path: _read_numpy(path) for _, path in paths if path.suffix.lower() == ".npz"
    }
    values: list[tuple[str, Any]] = []
    files: list[tuple[str | None, Path]] = []
    for name, path in paths:
        arrays = archives.get(path, {})
        if path not in archives or isinstance(arrays, np.ndarray):
            files.append((name, path))
        elif name is None:
            positional = {f"arr_{index}": key for index, key in enumerate(infos)}
            values += [
                (key if key in infos else positional.get(key, key), array) for key, array in arrays.items()
            ]
        elif name in arrays or len(arrays) == 1:
            values.append((name, arrays.get(name, next(iter(arrays.values())))))
        else:
            raise InputError(f"{path} has no array {name!r}; it has {listing(list(arrays))}")
    taken = {name for name, _ in (*values, *files)}
    left = (name for name in infos if name not in taken)
    for given, path in files:
        name = given if given is not None else next(left, None)
        if name is None:
            raise InputError(f"{path} is one file too many: the model's {stem}s are {listing(list(infos))}")
        if path.suffix.lower() in (".npy", ".npz"):
            values.append((name, _read_numpy(path)))
        elif path.suffix.lower() == ".pb":
            values.append((name, _read_tensor_proto(path)))
        elif path.suffix.lower() == ".bin":
            if name not in infos:
                known = f"{listing(list(infos))}{suggestion(name, infos)}"
                raise InputError(f"{path} is raw, so {name!r} must be one of the {stem}s, {known}")
            values.append((name, _read_raw(path, infos[name], dtypes.get(name, dtypes.get(None)))))
        else:
            raise InputError(f"cannot tell what {path} holds; it must end in .npy, .npz, .pb or .bin")
    names = [name for name, _ in values]
    for name in {name for name in names if names.count(name) > 1}:
        raise InputError(f"{stem} {name!r} is given twice")
    return dict(values)


def _flat_arrays(name: str, value: Any) -> Iterator[tuple[str, NDArray[Any]]]:
    """In types that NumPy saves without pickling. A collection's parts get a suffix."""
    if isinstance(value, dict):
        yield f"{name}.keys", np.array(list(value))
        yield f"{name}.values", np.array(list(value.values()))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _flat_arrays(f"{name}.{index}", item)
    elif value is not None and value.dtype.hasobject:
        yield name, value.astype(str)
    elif value is not None and value.dtype.isbuiltin != 1:
        yield name, value.astype(np.float32 if "float" in value.dtype.name else np.int8)
    elif value is not None:
        yield name, value


@contextlib.contextmanager
def _new_file(path: Path) -> Iterator[IO[bytes]]:
    """The file appears whole or not at all. Its content waits in memory: NumPy cannot write to a pipe."""
    content = io.BytesIO()
    yield content
    _core.write_file(path, content.getbuffer())


def save_values(target: Path, values: Mapping[str, Any]) -> list[str]:
    """Writes an .npz, one .npy or .bin, or else a folder of .npy files. Returns their paths."""
    arrays = dict(pair for name, value in values.items() for pair in _flat_arrays(name, value))
    if target.suffix.lower() == ".npz":
        # np.savez takes the names as keywords, so it could not save an output that is called "file".
        with _new_file(target) as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
        return [str(target)]
    if target.suffix.lower() in (".npy", ".bin"):
        if len(arrays) != 1:
            raise InputError(
                f"{target} can hold one array, but there are {len(arrays)}; give an .npz or a folder"
            )
        paths = {target: next(iter(arrays.values()))}
    elif target.suffix.lower() in _UNWRITTEN_FORMATS and not target.is_dir():
        raise InputError(f"cannot write {target}; outputs are saved as .npz, .npy or .bin, or into a folder")
    else:
        target.mkdir(parents=True, exist_ok=True)
        paths = {}
        for name, array in arrays.items():
            # The model chooses the names, and must not choose the folder.
            stem = re.sub(r"[^\w.-]|^\.", "_", name, flags=re.ASCII)[:200]
            while target / f"{stem}.npy" in paths:
                stem += "_"
            paths[target / f"{stem}.npy"] = array
    for path, array in paths.items():
        with _new_file(path) as file:
            if path.suffix.lower() == ".bin":
                file.write(array.tobytes())
            else:
                np.save(file, array)
    return [str(path) for path in paths]
