"""An array as pyadjoint's optimisers and Taylor tests see it. None of this is recorded."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np
from pyadjoint import OverloadedType, stop_annotating

from tapekit.arrays import array as arrays
from tapekit.errors import InputError
from tapekit.ops.base import Value


class Vector(OverloadedType):
    """The base of `Array`."""

    @classmethod
    def _ad_init_object(cls, obj: Any) -> Any:
        with stop_annotating():
            return arrays.Array(obj)

    def _ad_init_zero(self, dual: bool = False) -> Any:
        return arrays.wrap(np.zeros(self.shape, self.dtype)[()])

    def _ad_convert_riesz(self, value: Any, riesz_map: Any = None) -> Any:
        if riesz_map not in (None, "l2"):
            raise InputError(f"An array has no Riesz map {riesz_map!r}. Leave it out.")
        return self._ad_init_object(value)

    def _ad_create_checkpoint(self) -> Value:
        from tapekit.arrays import origins  # It needs the class.

        # `Control.update` takes this, and the results at that point then depend on the array.
        return origins.inherit(self.value, [self]) if arrays.is_live(self) else self.value

    def _ad_restore_at_checkpoint(self, checkpoint: Value) -> Any:
        return self._ad_init_object(checkpoint)

    def _ad_copy(self) -> Any:
        return arrays.wrap(self._current().copy(), name=self.tf_name)

    def _ad_mul(self, other: Any) -> Any:
        return arrays.wrap(self._current() * _plain(other))

    def _ad_add(self, other: Any) -> Any:
        return arrays.wrap(self._current() + _plain(other))

    def _ad_imul(self, other: Any) -> None:
        self._replace(self._ad_mul(other))

    def _ad_iadd(self, other: Any) -> None:
        self._replace(self._ad_add(other))

    def _ad_dot(self, other: Any) -> float:
        return float(np.vdot(self._current(), _plain(other)).real)

    def _ad_dim(self) -> int:
        return prod(self.shape)

    @staticmethod
    def _ad_assign_numpy(dst: Any, src: Any, offset: int) -> tuple[Any, int]:
        end = offset + prod(np.shape(dst))
        new = arrays.wrap(np.array(src[offset:end], float).reshape(np.shape(dst))[()])
        if isinstance(dst, Vector):
            dst._replace(new)
        return dst if isinstance(dst, Vector) else new, end

    @staticmethod
    def _ad_to_list(m: Any) -> list[float]:
        entries: list[float] = np.ravel(_plain(m)).tolist()
        return entries


def _plain(value: Any) -> Value:
    return value._current() if isinstance(value, Vector) else np.asarray(value)
