"""What a worker tells the user about pages that may be missing."""

import logging
from typing import Any

logger = logging.getLogger("firstseen.scrapy")

_FAILED = "firstseen/failed/"


class RequestWarnings:
    """Logs each kind of warning for the first request that it applies to."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def warn(self, message: str, *arguments: object) -> None:
        if message not in self._logged:
            self._logged.add(message)
            logger.warning(f"{message}. No more such requests will be logged", *arguments)


def log_summary(stats: dict[str, Any], set_name: str) -> None:
    failures = {name.removeprefix(_FAILED): n for name, n in stats.items() if _FAILED in name}
    if failures:
        logger.warning(
            "Pages that failed and are set aside: %d (%s). The next run tries them again",
            sum(failures.values()),
            ", ".join(f"{reason}: {count}" for reason, count in sorted(failures.items())),
        )
    if (others := stats.get("firstseen/set_aside", 0) - sum(failures.values())) > 0:
        logger.warning(
            "Other pages that are set aside: %d. To list them, run "
            "`firstseen export --set %s --state set_aside`. Those that kept killing workers are "
            "tried again only after `firstseen requeue --set %s --reason lease_lapsed`",
            others,
            set_name,
            set_name,
        )


def log_nothing_new(set_name: str, *, is_joined: bool) -> None:
    if is_joined:
        logger.warning(
            "This worker found nothing new. It joined a run that had begun, whose start URLs "
            "other workers took. With Scrapy's own scheduler, give each worker its own start URLs"
        )
        return
    logger.warning(
        "Nothing was new: the set %r holds every page that the start requests led to, from "
        "earlier runs. To look for new pages in listings and sitemaps, set FIRSTSEEN_REVISIT. To "
        "start afresh, name another set in FIRSTSEEN_SET, or delete this one with "
        "`firstseen sets delete %s`",
        set_name,
        set_name,
    )
