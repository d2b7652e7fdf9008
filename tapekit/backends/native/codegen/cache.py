"""Machine code for a source: from this process, from the disk, or from Numba.

A file holds a checksum and then object code. Nothing in it is unpickled.
"""

from __future__ import annotations

import os
from collections import Counter
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from tempfile import NamedTemporaryFile
from threading import Lock
from typing import Any

import llvmlite
import numba
from llvmlite import binding
from platformdirs import user_cache_path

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
    from tapekit.backends.native.codegen.intrinsics import NAMES, SIGNATURE

    scope = {**NAMES, "__name__": __name__}
    exec(source, scope)
    compiled = numba.cfunc(SIGNATURE, error_model="numpy")(scope["kernel"])
    module = binding.parse_assembly(compiled.inspect_llvm())
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name == compiled.native_name:
            symbol.name = name
        elif not symbol.is_declaration:
            symbol.linkage = "internal"
    machine = _target_machine()
    passes = binding.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions(0)))
    return bytes(machine.emit_object(module))


@cache
def _processor() -> tuple[str, str]:
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


@cache
def _versions() -> str:
    """All that decides the machine code, beside the source."""
    here = Path(__file__)
    names = "cache.py", "intrinsics.py", "exponentials.py"
    own = [here.with_name(name).read_text("utf-8") for name in names]
    settings = [numba.config.OPT, numba.config.LOOP_VECTORIZE, numba.config.CPU_NAME]
    libraries = numba.__version__, llvmlite.__version__
    return repr([*own, *settings, *libraries, binding.get_process_triple(), *_processor()])


def _target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(*_processor(), opt=3, jit=True)


@cache
def _engine() -> Any:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _target_machine())
