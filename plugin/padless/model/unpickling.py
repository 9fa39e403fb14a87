"""Reads checkpoints without running the code that their pickles name.

torch's own `weights_only` cannot read a sharded checkpoint's index, nor pass over an object that it does not know.
"""

import contextlib
import datetime
import enum
import importlib
import io
import os
import pickle
import tarfile
import types
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO, Any, ClassVar, TypeAlias

import numpy as np
import torch

from padless.model.patching import patched_attributes
from padless.util.errors import PadlessError

Unpickled: TypeAlias = Any  # Whatever a checkpoint holds.
_File: TypeAlias = str | os.PathLike[str] | IO[bytes]

_torch_load = torch.load
_ZIP_MAGIC = b"PK\x03\x04"

# Calling any of these only builds a value.
_DATA_TYPES = {
    "builtins": "bool bytearray bytes complex dict float frozenset int list range set slice str tuple",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "pathlib": "Path PosixPath PurePosixPath",
    "torch": "Size Tensor device",
    "torch._tensor": "_rebuild_from_type_v2",
    "torch._utils": "_rebuild_parameter _rebuild_parameter_with_state _rebuild_tensor_v2 _rebuild_tensor_v3",
    "torch.nn.parameter": "Parameter",
    "torch.serialization": "_get_layout",
    "torch.storage": "UntypedStorage",
    "torch.torch_version": "TorchVersion",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": (
        "BytesStorageMetadata ChunkStorageMetadata Metadata MetadataIndex StorageMeta TensorProperties "
        "TensorStorageMetadata _MEM_FORMAT_ENCODING"
    ),
}
_RENAMED_MODULES = {
    "__builtin__": "builtins",
    "pathlib._local": "pathlib",
    "numpy.core.multiarray": "numpy._core.multiarray",
}
_RENAMED_BUILTINS = {"long": "int", "unicode": "str", "xrange": "range"}  # torch's protocol has Python 2's names.


class Skipped:
    """This stands for an object that could be built only by running its code. It keeps nothing."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def _discard(self, *arguments: object) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = _discard

    def __call__(self, *arguments: object) -> "Skipped":
        return self


def _encode(text: str, encoding: str) -> bytes:
    """Decode bytes as torch's protocol writes them. Another encoding's name could import a module."""
    return text.encode("latin1")


def _numeric_dtype(name: object, *flags: object) -> np.dtype | Skipped:
    """Only numbers are built, since an array of objects would take the file's bytes for pointers."""
    is_numeric = isinstance(name, str) and name[:1] in "biufc" and name[1:].isdecimal()
    return np.dtype(str(name), copy=True) if is_numeric else Skipped()


def _empty_array(*arguments: object) -> np.ndarray:
    return np.empty(0)


def _scalar(dtype: object, content: bytes) -> object:
    return np.frombuffer(content, dtype)[0] if isinstance(dtype, np.dtype) else Skipped()


_REPLACEMENTS: dict[str, object] = {
    "_codecs.encode": _encode,
    "numpy.dtype": _numeric_dtype,
    "numpy.ndarray": Skipped,  # It is only ever an argument of `_reconstruct`.
    "numpy._core.multiarray._reconstruct": _empty_array,
    "numpy._core.multiarray.scalar": _scalar,
}


class _DataUnpickler(pickle._Unpickler):
    """This builds plain data, and the `allowed` classes. It tells `on_unknown` of any other, and skips it."""

    dispatch: ClassVar[dict[int, Callable[..., None]]] = dict(pickle._Unpickler.dispatch)
    stack: list[Unpickled]
    allowed: ClassVar[dict[str, object]]
    on_unknown: ClassVar[Callable[[str], None]]

    def find_class(self, module: str, name: str) -> object:
        module = _RENAMED_MODULES.get(module, module)
        if module == "builtins":
            name = _RENAMED_BUILTINS.get(name, name)
        full_name = f"{module}.{name}"
        if full_name in self.allowed:
            return self.allowed[full_name]
        if name in _DATA_TYPES.get(module, "").split():
            return getattr(importlib.import_module(module), name)
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return getattr(torch, name)
        type(self).on_unknown(full_name)
        return Skipped

    def _set_state(self) -> None:
        """Give an object its state, unless that would change one that the whole process shares."""
        target, state = self.stack[-2:]
        is_shared = isinstance(target, type | enum.Enum | datetime.timezone) or callable(target)
        if is_shared and not isinstance(target, Skipped):
            raise pickle.UnpicklingError("it would change a class or a function")
        if isinstance(target, np.dtype):  # Only the byte order is taken, since its flags could claim objects.
            self.stack[-2:] = [target.newbyteorder(state[1])]
        elif isinstance(target, np.ndarray) and isinstance(state[2], Skipped):
            type(self).on_unknown("numpy.ndarray")
            self.stack[-2:] = [Skipped()]
        else:
            super().load_build()  # type: ignore[misc]  # The stubs leave it out.

    dispatch[pickle.BUILD[0]] = _set_state


def _pickle_module(classes: Iterable[type], on_unknown: Callable[[str], None]) -> types.SimpleNamespace:
    """Return a stand-in for the module `pickle`. It also builds what `torch.serialization.add_safe_globals` lists."""
    allowed: dict[str, object] = {}
    for entry in (*torch.serialization.get_safe_globals(), *classes):
        if isinstance(entry, tuple):
            allowed[entry[1]] = entry[0]
        else:
            allowed[f"{entry.__module__}.{entry.__qualname__}"] = entry
    settings = {"allowed": {**allowed, **_REPLACEMENTS}, "on_unknown": on_unknown}
    unpickler = type("Unpickler", (_DataUnpickler,), settings)
    return types.SimpleNamespace(
        __name__="pickle", Unpickler=unpickler, load=lambda file: unpickler(file).load(), dump=pickle.dump
    )


def _check_archive(file: _File) -> None:
    """Refuse the two kinds of file that `torch.load` reads by other means: TorchScript, and its format before 1.6."""
    with open(file, "rb") if isinstance(file, str | os.PathLike) else contextlib.nullcontext(file) as stream:
        start = stream.tell()
        is_zip = stream.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
        stream.seek(start)
        if not is_zip or torch.serialization._is_torchscript_zip(torch._C.PyTorchFileReader(stream)):
            raise pickle.UnpicklingError("it is not an archive of `torch.save`")
        stream.seek(start)


def _load(pickle_module: object, file: _File, map_location: Unpickled = None, **options: Unpickled) -> Unpickled:
    """Do what `torch.load` does, but with `pickle_module` wherever that would use `pickle` itself."""
    if options.pop("weights_only", None):
        return _torch_load(file, map_location, weights_only=True, **options)
    _check_archive(file)
    return _torch_load(file, map_location, pickle_module, weights_only=False, **options)


def _storage_from_rank(content: bytes) -> Unpickled:
    """Read a tensor's storage that another rank has pickled, in the old format. No checkpoint can reach this."""
    return _torch_load(io.BytesIO(content), weights_only=False)


def load_checkpoint(path: str | os.PathLike[str]) -> Unpickled:
    """Read a file of `torch.save` to the host. What is neither a tensor nor plain data becomes a `Skipped`."""
    return _load(_pickle_module((), lambda name: None), os.fspath(path), "cpu", mmap=True)


@contextlib.contextmanager
def without_pickled_code(classes: Iterable[type] = (), *, skips_unknown: bool) -> Iterator[None]:
    """Make torch read checkpoints, whole or sharded, as `load_checkpoint` does, for a library that loads them itself.

    Args:
        classes: More classes to build, which must be plain data.
        skips_unknown: Whether any other object is skipped. If not, it is an error.
    """
    from torch.distributed.checkpoint import filesystem  # A slow import.

    refusals = []

    def on_unknown(name: str) -> None:
        if not skips_unknown:
            refusals.append(name)
            raise pickle.UnpicklingError(name)

    pickle_module = _pickle_module(classes, on_unknown)
    patches: list[tuple[object, str, object]] = [
        (torch, "load", partial(_load, pickle_module)),
        (filesystem, "pickle", pickle_module),
        (torch.storage, "_load_from_bytes", _storage_from_rank),
    ]
    if hasattr(tarfile, "data_filter"):  # A checkpoint may be a tar file, whose members could lie anywhere.
        patches.append((tarfile, "fully_trusted_filter", tarfile.data_filter))
    try:
        with patched_attributes(*patches):
            yield
    except BaseException as error:  # torch wraps a sharded checkpoint's errors in one that is no `Exception`.
        if refusals:
            raise PadlessError(
                f"The checkpoint holds a pickled `{refusals[0]}`, and padless runs no code from a checkpoint. If you "
                "trust it, pass it to `torch.serialization.add_safe_globals` in a file of `code_paths`. Or take only "
                "the weights, with `load_weights_only: true`."
            ) from None
        if isinstance(error, pickle.UnpicklingError):
            raise PadlessError(f"Cannot read the checkpoint: {error}.") from None
        raise
