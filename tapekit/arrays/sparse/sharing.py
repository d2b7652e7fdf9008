"""Refuses a matrix that a write would have reached in SciPy and has not here, or the reverse."""

from __future__ import annotations

from weakref import WeakSet

from tapekit.arrays.array import Array, root_of
from tapekit.arrays.sparse.layout import Layout
from tapekit.errors import UnsupportedError


class Sharing:
    """A group of storages that are separate here, and whose `.data` may be one array in SciPy."""

    def __init__(self) -> None:
        self.members: WeakSet[Member] = WeakSet()
        self.watched: list[tuple[Array, int, Member | None]] = []

    def watch(self, data: Array, owner: Member | None = None) -> None:
        """A write into `data` counts as one by `owner`."""
        self.watched.append((root_of(data), root_of(data)._version, owner))

    def catch_up(self) -> None:
        for i, (root, version, owner) in enumerate(self.watched):
            if root._version != version:
                self.watched[i] = root, root._version, owner
                self.note_write(owner)

    def note_write(self, writer: Member | None) -> None:
        for member in self.members:
            member.is_stale |= member is not writer


class Member:
    """A storage's place in such a group. It is stale once another member has been written to."""

    def __init__(self, sharing: Sharing) -> None:
        sharing.catch_up()
        sharing.members.add(self)
        self.sharing, self.is_stale = sharing, False

    def check(self) -> None:
        self.sharing.catch_up()
        if self.is_stale:
            raise UnsupportedError(
                "In SciPy this sparse matrix may share its entries with a matrix or an array that "
                "has since been written to, and here it has not followed. Call .copy() on it when "
                "it is made, or make it after the write."
            )


def check_still_shared(before: Layout, now: Layout) -> None:
    """For a matrix whose storage another matrix has assigned into. If that added an entry, SciPy
    would have given the other new arrays, so the two no longer agree."""
    if now.plain().format == "coo" or now.settled().nnz != before.settled().nnz:
        raise UnsupportedError(
            "This sparse matrix shared its entries with another, as A.T and csr_array(A) do with "
            "A, and an assignment has since added entries to the other. SciPy then leaves this one "
            "with a part of the change. Call .copy() on it when it is made, or make it after the "
            "assignment."
        )
