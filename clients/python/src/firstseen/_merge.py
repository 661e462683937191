"""Which concurrent calls share a request, and what each hears of it, without I/O.

A merged request carries each claim whole, with its own idempotency key, so the same claim sent
alone is its retry. A group therefore gets one try, after which each member goes on alone.
"""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any

from . import _answers
from ._batch import Batch, to_json
from ._errors import Refused
from ._http import Answer, Call, FailedTry, Reply

# Within the server's limits on merged claims.
MOST_MEMBERS = 64
MOST_BYTES = 128 << 10

# The seconds for which a thread's group gathers members behind a request that is under way.
PATIENCE = 0.001


class Member:
    """A call whose keys fit in one request."""

    def __init__(self, call: Call, batch: Batch, terms: dict[str, Any]) -> None:
        self.call = call
        self.batch = batch
        self.terms = terms
        self.size = len(call.body or "") + len(call.idempotency_key or "")
        self.may_join = self.size <= MOST_BYTES
        # A forked process must not wait for a leader that stayed in its parent.
        self.kind: Hashable = (os.getpid(), call.path, *terms.items(), *batch.columns)
        """Only calls of one kind are merged."""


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
        self._is_claim = leader.call.idempotency_key is not None
        self._reply: Reply | None = None
        self._is_withdrawn = False
        # For each member of a merged request, its claim's or its keys' indexes in the answer.
        self._spans: dict[Member, range] = {}
        self._length = 0

    def call(self) -> Call:
        self.members = {each: left for each, left in self.members.items() if not left()}
        if len(self.members) == 1:
            return self.leader.call
        for each in self.members:
            start = self._length
            self._length += 1 if self._is_claim else len(each.batch.keys)
            self._spans[each] = range(start, self._length)
        path = self.leader.call.path
        if self._is_claim:
            claims = ",".join([_as_claim(each.call) for each in self.members])
            return Call("POST", f"{path}/merged", f'{{"claims":[{claims}]}}')
        batch = Batch.join([each.batch for each in self.members])
        return Call("POST", path, batch.body(range(self._length), self.leader.terms))

    def before_body(self) -> None:
        """A connection can take long to open, and a caller who left meanwhile claims nothing."""
        if self._is_withdrawn or any(left() for left in self.members.values()):
            self._is_withdrawn = True
            raise ConnectionAbortedError("a merged call was cancelled")

    def settle(self, reply: Reply | None) -> None:
        self._reply = None if self._is_withdrawn else reply
        # An interrupted leader's body may still be on its way to the connection.
        self._is_withdrawn = True
        for wake in self.wakers:
            wake()

    def reply_to(self, member: Member) -> Reply | None:
        """``None`` if the member is to try alone at once."""
        reply, span = self._reply, self._spans.get(member)
        if reply is None or span is None:
            return reply
        if isinstance(reply, FailedTry):
            # A refusal may be of another member, or of the merging itself.
            return None if issubclass(reply.kind, Refused) else reply
        if self._is_claim:
            return Answer(_answers.nth(reply.value, span.start, self._length))
        return Answer(_answers.share(reply.value, span, self._length))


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


def _as_claim(call: Call) -> str:
    return f'{{"idempotency_key":{to_json(call.idempotency_key)},"body":{call.body}}}'
