"""Makes a request that has no copy again, by scraping the page that made it.

Such a request's payload is a *recipe*: the copy of its nearest ancestor that has one, and the steps
from there. A step names one of the requests that a page led to. With no ancestor, the first step
names a request that the spider makes by itself, as in ``start``.
"""

import json
from collections import Counter, OrderedDict
from weakref import WeakSet

from scrapy import Request, Spider

from ._copies import Payload, restore, stub
from ._flights import Flight
from ._keys import digest
from ._ticket import Ticket
from ._values import NoCopy

# The requests of one page are reclaimed at about the same time, and share a replay.
_PAGES_KEPT = 16


def step(parent: Payload, key: str, occurrence: int) -> str:
    """Unique to one request of one page, although a page may ask for a key many times."""
    return _short_digest([_name(parent), key, occurrence])


def recipe(parent: Payload, *steps: str) -> Payload:
    if "unrestorable" in parent:
        return stub(parent["unrestorable"])
    if "steps" in parent:
        return {"origin": parent["origin"], "steps": [*parent["steps"], *steps]}
    return {"origin": parent, "steps": list(steps)}


class Replays:
    def __init__(self, spider: Spider) -> None:
        self._spider = spider
        self._roots: dict[str, Request] = {}
        self._root_counts: Counter[str] = Counter()
        self._outputs: OrderedDict[str, dict[str, Request]] = OrderedDict()
        self.used: WeakSet[Request] = WeakSet()
        """Requests that have been claimed. Their callbacks may have changed what they hold."""
        self._waiting: dict[str, list[Ticket]] = {}

    def waiting(self) -> list[Ticket]:
        return [ticket for tickets in self._waiting.values() for ticket in tickets]

    def forget(self) -> None:
        """Lets go of the responses that the kept requests may refer to."""
        self._outputs.clear()

    def root_recipe(self, request: Request, key: str, *, filtered: bool) -> Payload:
        """Keeps a request that no page made. Every worker's ``start`` makes the same ones."""
        self._root_counts[key] += not filtered
        name = _short_digest([key, 0 if filtered else self._root_counts[key]])
        self._roots.setdefault(name, request.copy())
        return {"origin": None, "steps": [name]}

    def flight_for(self, ticket: Ticket) -> Flight | None:
        """The ticket's own flight, or a replay of an ancestor; ``None`` if one is under way."""
        payload = ticket.payload
        if "steps" not in payload:
            return Flight(restore(payload, self._spider), ticket, reclaimed=True)
        path = _path(payload)
        for depth in reversed(range(len(path))):
            is_ancestor = depth < len(path) - 1
            if is_ancestor and path[depth] in self._waiting:
                self._waiting[path[depth]].append(ticket)
                return None
            if (request := self._take(payload, path, depth)) is None:
                continue
            waiting = self._waiting.setdefault(path[depth], [])
            if not is_ancestor:
                return Flight(request, ticket, reclaimed=True, remade=True)
            waiting.append(ticket)
            ancestor = Ticket("", {"origin": payload["origin"], "steps": path[1 : depth + 1]})
            return Flight(request, ancestor, remade=True, is_replay=True)
        raise NoCopy("it has no copy, and the spider has not made it again")

    def end(self, remade: Flight) -> list[tuple[Ticket, bool]]:
        """The tickets that waited for a flight, and whether it led to the next step of each."""
        depth, name = len(remade.ticket.payload["steps"]), _name(remade.ticket.payload)
        if remade.outputs:
            self._outputs[name] = remade.outputs
            self._outputs.move_to_end(name)
        if len(self._outputs) > _PAGES_KEPT:
            self._outputs.popitem(last=False)
        tickets = self._waiting.pop(name, [])
        return [(each, each.payload["steps"][depth] in remade.outputs) for each in tickets]

    def _take(self, payload: Payload, path: list[str], depth: int) -> Request | None:
        """A callback may change what its request holds, so a page's output serves only once."""
        if depth == 0:
            origin = payload["origin"]
            return None if origin is None else restore(origin, self._spider)
        if path[depth] in self._roots:
            return self._roots[path[depth]].copy()
        request = self._outputs.get(path[depth - 1], {}).pop(path[depth], None)
        return None if request is None or request in self.used else request


def _name(payload: Payload) -> str:
    """The last of its path, without hashing the origin where a step names it."""
    steps: list[str] = payload.get("steps", [])
    return (steps or _path(payload))[-1]


def _path(payload: Payload) -> list[str]:
    """The names of the requests from the origin down to this one."""
    if "steps" not in payload:
        return [_short_digest(payload)]
    return [_short_digest(payload["origin"]), *payload["steps"]]


def _short_digest(value: object) -> str:
    return digest(json.dumps(value).encode())[:16]
