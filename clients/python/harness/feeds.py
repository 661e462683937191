"""Feed exports of each kind, and what a user could read back from them."""

import csv
import gzip
import json

GZIP = {"postprocessing": ["scrapy.extensions.postprocessing.GzipPlugin"]}

# All workers append to one file where the format allows it.
FEEDS = {
    "jsonl": ("items.jsonl", {"format": "jsonlines"}),
    "gzip": ("items.gz", {"format": "jsonlines"} | GZIP),
    "json": ("%(batch_time)s.json", {"format": "json"}),
    "batches": ("%(batch_time)s.json", {"format": "json", "batch_item_count": 7}),
    "csv": ("items.csv", {"format": "csv"}),
}


def feed_settings(folder, kind):
    name, options = FEEDS[kind]
    return {"FEEDS": {str(folder / name): options | {"overwrite": False}}}


def read_feeds(folder):
    """A JSON array that was cut short gives nothing. Any other damage is an error."""
    items = []
    for path in sorted(folder.glob("*")):
        data = path.read_bytes()
        text = (gzip.decompress(data) if path.suffix == ".gz" else data).decode()
        if path.suffix == ".csv":
            rows = csv.DictReader(text.splitlines())
            items += [row for row in rows if list(row) != list(row.values())]
        elif path.suffix != ".json":
            items += map(json.loads, text.splitlines())
        elif text.endswith("\n]"):
            items += json.loads(text)
    return items
