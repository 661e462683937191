"""Which concurrent calls share a request, and what each does next, without I/O.

A group gets one try. If that cannot have taken effect, each member goes on alone. Otherwise a
member that needs another try repeats the whole request, since nothing else is a retry to the
server. So the members' retries, deadlines and cancellations are independent.
"""

import os
import secrets
import threading
from collections.abc import Callable, Hashable
from typing import Any

from ._batch import Batch
from ._http import Call, FailedTry, Reply
from ._seat import Seat

# These bound what is sent again after a lost answer, and the length of an error's key.
MOST_MEMBERS = 64
MOST_BYTES = 128 << 10

# The seconds for which a thread's group gathers members behind a request that is under way.
PATIENCE = 0.001


class Member:
    """A call whose keys fit in one request."""

    def __init__(
        self, alone: Call, batch: Batch, terms: dict[str, Any], seat: Seat | None = None
    ) -> None:
        self.alone = alone
        self.batch = batch
        self.terms = terms
        self.size = len(alone.body or "")
        versions = set(batch.columns.get("versions", ()))
        # A request takes one version for a key, and only the server knows which keys are equal.
        self.may_join = not seat and len(versions) <= 1 and self.size <= MOST_BYTES
        # A forked process must not wait for a leader that stayed in its parent.
        self.kind: Hashable = (os.getpid(), alone.path, *terms.items(), *batch.columns, *versions)
        """Calls of one kind get the same answers together as they would one after another."""
        self.seat = seat
        """Set once a shared request may have taken effect."""

    @property
    def call(self) -> Call:
        return self.seat.call if self.seat else self.alone


class Group:
    """The members of one request. The first to join is its leader, and sends it."""

    def __init__(self, leader: Member, is_behind: bool) -> None:
        self.leader = leader
        self.is_behind = is_behind
        self.is_open = True
        self.keys = self.size = 0
        self.members: dict[Member, Callable[[], bool]] = {}
        """Each with a test of whether its caller has left."""
        self.wakers: list[Callable[[], object]] = []
        self.reply: Reply | None = None
        """``None`` if each member has yet to make its first try."""
        self._shared: Call | None = None
        self._is_sent = self._is_withdrawn = False

    def call(self) -> Call:
        alone = self.leader.alone
        self.members = {each: left for each, left in self.members.items() if not left()}
        if len(self.members) == 1:
            return alone
        batch = Batch.join([each.batch for each in self.members])
        body = batch.body(range(len(batch.keys)), self.leader.terms)
        key = alone.idempotency_key and secrets.token_hex(16)
        self._shared = Call("POST", alone.path, body, key)
        return self._shared

    def before_body(self) -> None:
        """A connection can take long to open, and a caller who left meanwhile claims nothing."""
        if self._is_withdrawn or any(left() for left in self.members.values()):
            self._is_withdrawn = True
            raise ConnectionAbortedError("a merged call was cancelled")
        self._is_sent = True

    def settle(self, reply: Reply | None) -> None:
        self.reply = None if self._is_withdrawn else reply
        # An interrupted leader's body may still be on its way to the connection.
        self._is_withdrawn = True
        if self._shared and self._is_sent and not _did_nothing(reply):
            start, total = 0, sum(len(each.batch.keys) for each in self.members)
            for each in self.members:
                stop = start + len(each.batch.keys)
                each.seat, start = Seat(self._shared, start, stop, total), stop
        for wake in self.wakers:
            wake()


class Merger:
    """One client's groups. Threads may share it."""

    def __init__(self, most_keys: int) -> None:
        self._most_keys = most_keys
        self._lock = threading.Lock()
        self._unsettled: dict[Hashable, list[Group]] = {}

    def join(
        self, member: Member, wake: Callable[[], object], has_left: Callable[[], bool]
    ) -> Group:
        """``wake`` is called when the group is settled, or for a leader, the group ahead of it."""
        member.may_join = False
        keys = len(member.batch.keys)
        with self._lock:
            groups = self._unsettled.setdefault(member.kind, [])
            if groups and self._has_room(groups[-1], keys, member.size):
                group = groups[-1]
                group.wakers.append(wake)
            else:
                group = Group(member, is_behind=bool(groups))
                if group.is_behind:
                    groups[-1].wakers.append(wake)
                groups.append(group)
            group.members[member] = has_left
            group.keys += keys
            group.size += member.size
        return group

    def close(self, group: Group) -> Call:
        with self._lock:
            group.is_open = False
        return group.call()

    def settle(self, group: Group, reply: Reply | None) -> None:
        """A leader must call this, with ``None`` if it was interrupted."""
        with self._lock:
            groups = self._unsettled[group.leader.kind]
            groups.remove(group)
            if not groups:
                del self._unsettled[group.leader.kind]
        group.settle(reply)

    def _has_room(self, group: Group, keys: int, size: int) -> bool:
        return (
            group.is_open
            and len(group.members) < MOST_MEMBERS
            and group.keys + keys <= self._most_keys
            and group.size + size <= MOST_BYTES
        )


def _did_nothing(reply: Reply | None) -> bool:
    return isinstance(reply, FailedTry) and (reply.status // 100 == 4 or reply.code == "overloaded")
