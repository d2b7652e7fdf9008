"""Machine code for a source: from this process, from the disk, or from LLVM.

A file holds a checksum and then object code. Nothing in it is unpickled.
"""

from __future__ import annotations

import os
from collections import Counter
from contextlib import suppress
from ctypes import CFUNCTYPE, c_int64, c_void_p
from functools import cache
from hashlib import sha256
from pathlib import Path
from platform import libc_ver
from tempfile import NamedTemporaryFile
from threading import Lock
from typing import Any

import llvmlite
from llvmlite import binding
from platformdirs import user_cache_path

from tapekit.backends.native.codegen.blas import link_blas
from tapekit.backends.native.codegen.libm import vector_prefix
from tapekit.backends.native.codegen.translation import translated
from tapekit.backends.native.processor import processor

KERNEL = CFUNCTYPE(None, c_void_p, c_int64, c_int64)
"""Makes the address of a `kernel(table, first, last)` callable from Python."""
_LOADED: dict[str, int] = {}
_LOCK = Lock()


def folder() -> Path:
    return Path(os.environ.get("TAPEKIT_CACHE_DIR") or user_cache_path("tapekit") / "kernels")


def address_of(source: str, origins: Counter[str] | None = None) -> int:
    """The address of the function `kernel` in `source`. `origins` counts where it came from."""
    with _LOCK:
        origin = "reused"
        if source not in _LOADED:
            name = f"kernel_{sha256((_versions() + source).encode()).hexdigest()[:40]}"
            origin, code = "read from the cache", _read(name)
            if code is None:
                origin, code = "compiled", _compiled(source, name)
                _write(name, code)
            engine = _engine()
            engine.add_object_file(binding.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _LOADED[source] = engine.get_function_address(name)
        if origins is not None:
            origins[origin] += 1
        return _LOADED[source]


def _checksum(name: str, code: bytes) -> bytes:
    return sha256(name.encode() + code).digest()


def _read(name: str) -> bytes | None:
    try:
        content = (folder() / name).read_bytes()
    except OSError:
        return None
    return content[32:] if content[:32] == _checksum(name, content[32:]) else None


def _write(name: str, code: bytes) -> None:
    # A cache that cannot be written costs time, and nothing else.
    with suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=folder(), delete=False) as file:
            try:
                file.write(_checksum(name, code) + code)
                file.close()
                os.replace(file.name, folder() / name)
            finally:
                Path(file.name).unlink(missing_ok=True)


def _compiled(source: str, name: str) -> bytes:
    machine, text = _compiler(), translated(source, name)
    text.triple, text.data_layout = machine.triple, str(machine.target_data)
    module = binding.parse_assembly(str(text))
    builder = binding.create_pass_builder(machine, binding.PipelineTuningOptions(speed_level=3))
    passes = _tidying() if "lanes(" in source else builder.getModulePassManager()
    passes.run(module, builder)
    return bytes(machine.emit_object(module))


def _tidying() -> Any:
    """The few passes that code needs which is vectorised already.

    LLVM's full pipeline takes five times as long.
    """
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    return passes


@cache
def _versions() -> str:
    """All that decides the machine code, beside the source."""
    own = [path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))]
    system = (
        binding.get_process_triple(),
        *processor(),
        processor().lanes,
        libc_ver(),
        vector_prefix(),
    )
    return repr([*own, llvmlite.__version__, *system])


def _target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(*processor(), opt=2, jit=True)


@cache
def _compiler() -> Any:
    """The target machine for compiling. The JIT engine takes ownership of a second one."""
    return _target_machine()


@cache
def _engine() -> Any:
    link_blas()
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _target_machine())
