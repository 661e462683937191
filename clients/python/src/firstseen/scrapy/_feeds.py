"""Follows items into Scrapy's feed exports, to learn when they are safe."""

import asyncio
import logging
import mmap
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from scrapy import Spider, signals
from scrapy.crawler import Crawler
from scrapy.exporters import (
    CsvItemExporter,
    JsonItemExporter,
    JsonLinesItemExporter,
    XmlItemExporter,
)
from scrapy.extensions.feedexport import FeedExporter, FeedSlot, FileFeedStorage, StdoutFeedStorage
from scrapy.utils.defer import ensure_awaitable

from .. import FirstseenError
from ._flights import current_flight, wrap

logger = logging.getLogger("firstseen.scrapy")

_IF_IT_EXISTS = ': put %(batch_time)s in its name, or for JSON Lines set FEED_MODE = "append"'


class Feed:
    """One output: a whole feed, or one batch of it."""

    def __init__(self, slot: FeedSlot, feeds: "Feeds") -> None:
        self.slot = slot
        self.path: Path | None = None
        """Where it is, if it is a local file."""
        self.streams = False
        """Whether each item can be read as soon as it is written."""
        self.stored = False
        self.is_wanted = False
        """Whether Scrapy has tried to open it."""
        self._feeds = feeds
        self._target: IO[bytes] | None = None
        wrap(slot, "start_exporting", self._take_item)

    @property
    def safe(self) -> bool:
        """Whether the items that it has taken would outlive this process."""
        return self.streams or self.stored

    def flush(self) -> None:
        """After each item, so that a kill tears no line and workers can append to one file."""
        if self.streams and self.slot.file is not None and not self.slot.file.closed:
            self.slot.file.flush()

    def sync(self) -> None:
        # The project may have moved a stored file away.
        if self.path is not None:
            with suppress(FileNotFoundError), self.path.open("rb+") as file:
                os.fsync(file.fileno())

    def _take_item(self, start_exporting: Callable[[], Any]) -> Any:
        """Scrapy calls this before each item. It may replace a slot's storage until the first."""
        if not self.is_wanted:
            self.is_wanted = True
            self._prepare()
        if flight := current_flight():
            flight.feeds.add(self)
        return start_exporting()

    def _prepare(self) -> None:
        # Exact classes, as a subclass may buffer, or upload the file once it is closed.
        slot, storage = self.slot, self.slot.storage
        self.streams = (
            type(storage) in (FileFeedStorage, StdoutFeedStorage)
            and slot.exporters[slot.format] in (JsonLinesItemExporter, CsvItemExporter)
            and "postprocessing" not in slot.feed_options
        )
        wrap(storage, "store", self._store)
        if type(storage) is FileFeedStorage:
            wrap(storage, "open", self._open_file)

    def _open_file(self, open_file: Callable[[Spider], IO[bytes]], spider: Spider) -> IO[bytes]:
        storage = self.slot.storage
        assert isinstance(storage, FileFeedStorage)
        path, mode = Path(storage.path), storage.write_mode
        has_items = path.is_file() and path.stat().st_size > 0
        is_document = self.slot.exporters[self.slot.format] in (JsonItemExporter, XmlItemExporter)
        would_spoil = mode == "wb" or (mode == "ab" and is_document)
        if has_items and would_spoil:
            with path.open("rb") as earlier:
                _lock(earlier)
            if not self._feeds.is_first_run:
                _keep(path)
        file = open_file(spider)
        if not path.is_file():
            return file
        if would_spoil:
            _lock(file)
        self.path = path
        if mode != "ab":
            return file
        if self.streams:
            # A full disk or a power cut may have torn its last line. The slice drops any BOM.
            encoding = self.slot.feed_options["encoding"] or "utf-8"
            line_feed = "\n".encode(encoding)[len("".encode(encoding)) :]
            if has_items and not _ends_with(path, line_feed):
                file.write(line_feed)
            return file
        # A kill must not leave half of an archive for the next run to append to.
        self._target = file
        return tempfile.TemporaryFile(dir=path.parent)

    async def _store(self, store: Callable[[IO[bytes]], Any], file: IO[bytes]) -> None:
        try:
            if self._target is not None:
                await asyncio.to_thread(_append, file, self._target)
            await ensure_awaitable(store(self._target or file))
        except Exception as error:
            self._feeds.on_close(self, f"could not be stored ({error!r})")
            raise
        self.stored = True
        self._feeds.on_close(self, None)


class Feeds:
    def __init__(
        self, crawler: Crawler, on_stored: Callable[[], None], stop: Callable[[str], None]
    ) -> None:
        self._settings = crawler.settings
        self._on_stored = on_stored
        self._stop = stop
        self._broken = False
        self.is_first_run = False
        self._feeds: dict[FeedSlot, Feed] = {}
        self.exporter = crawler.get_extension(FeedExporter)
        if self.exporter is not None:
            wrap(self.exporter, "_start_new_batch", self._new_feed)
            # Scrapy only logs a handler's error, so the handler is called from here.
            crawler.signals.disconnect(self.exporter.item_scraped, signals.item_scraped)
            crawler.signals.connect(self._export, signals.item_scraped)

    async def open(self) -> None:
        """Finds a feed that cannot be written before any page is fetched."""
        exporter = self.exporter
        if exporter is None and not (self._settings["FEEDS"] or self._settings["FEED_URI"]):
            return
        if exporter is None or len(exporter.slots) < len(exporter.feeds):
            raise FirstseenError("Scrapy has not set up every feed in FEEDS: see its error above")
        for slot in exporter.slots:
            if not self.is_first_run and _may_replace_remote_object(slot):
                trouble = "may replace an earlier run's items: put %(batch_time)s in its name"
                logger.warning("Only new pages are exported, and %s", _trouble(slot, trouble))
            if slot.store_empty:
                try:
                    await ensure_awaitable(slot.start_exporting())
                except Exception as error:
                    exporter.slots.remove(slot)
                    remedy = _IF_IT_EXISTS if isinstance(error, FileExistsError) else ""
                    trouble = _trouble(slot, f"cannot be opened ({error}){remedy}")
                    raise FirstseenError(trouble) from error

    async def sync(self, feeds: Iterable[Feed]) -> None:
        """An acknowledgement outlives a power cut, so its items must too."""
        for feed in feeds:
            if feed.path is not None:
                await asyncio.to_thread(feed.sync)

    def _new_feed(self, start_new_batch: Callable[..., FeedSlot], **arguments: Any) -> FeedSlot:
        slot = start_new_batch(**arguments)
        self._feeds[slot] = Feed(slot, self)
        return slot

    async def _export(self, item: Any, spider: Spider) -> None:
        assert self.exporter is not None
        flight = current_flight()
        try:
            await ensure_awaitable(self.exporter.item_scraped(item=item, spider=spider))
            for feed in self._feeds.values():
                feed.flush()
        except OSError as error:
            self._break(f"a feed cannot be written ({error})")
            raise
        except Exception as error:
            if flight:
                flight.note_error("feed_error", error)
            raise
        finally:
            for feed in self._feeds.values():
                if feed.is_wanted and feed.slot.exporter is None:
                    self._break(_trouble(feed.slot, "cannot be opened"))
            if flight:
                flight.interrupted |= self._broken

    def on_close(self, feed: Feed, trouble: str | None) -> None:
        del self._feeds[feed.slot]
        if trouble:
            self._break(_trouble(feed.slot, trouble))
        else:
            self._on_stored()

    def _break(self, message: str) -> None:
        self._broken = True
        self._stop(message)


def _trouble(slot: FeedSlot, trouble: str) -> str:
    # A remote feed's address may hold a password.
    return f"the feed {slot.uri.rpartition('@')[2]} {trouble}"


def _may_replace_remote_object(slot: FeedSlot) -> bool:
    options = slot.feed_options
    keeps = options.get("overwrite") is False or options.get("mode") in ("append", "create")
    is_local = isinstance(slot.storage, FileFeedStorage | StdoutFeedStorage)
    return not (is_local or keeps or "time)s" in slot.uri_template)


def _keep(path: Path) -> None:
    """Its items come from pages that are done, which no run would export again."""
    written = time.strftime("%Y-%m-%dT%H-%M-%S", time.gmtime(path.stat().st_mtime))
    real = path.resolve()
    stem, dot, suffixes = real.name.partition(".")
    kept = real.rename(real.with_name(f"{stem}.{written}-{secrets.token_hex(3)}{dot}{suffixes}"))
    logger.warning("This run exports only new pages, so the earlier %s is kept as %s", path, kept)


def _lock(file: IO[bytes]) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError("another worker is writing to it") from None


def _ends_with(path: Path, end: bytes) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(end)))
        return file.read() == end


def _append(source: IO[bytes], target: IO[bytes]) -> None:
    """In one write, which another worker's cannot come between."""
    with source:
        source.flush()
        if source.tell():
            with mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ) as whole:
                target.write(whole)
