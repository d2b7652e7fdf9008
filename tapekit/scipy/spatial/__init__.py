"""`scipy.spatial`, whose distances take taped points."""

from __future__ import annotations

from typing import Any

import scipy.spatial as _scipy

from tapekit.scipy._mirror import Mirror
from tapekit.scipy.spatial import distance

_taped = Mirror(_scipy, globals()).taped


@_taped
def distance_matrix(x: Any, y: Any, p: Any = 2, threshold: int = 1000000) -> Any:
    return distance.cdist(x, y, "minkowski", p=p)
