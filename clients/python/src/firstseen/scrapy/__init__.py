"""The Scrapy add-on: ``ADDONS = {"firstseen.scrapy.Addon": 0}``."""

import scrapy

# Before the other imports, which fail obscurely on an older Scrapy.
if scrapy.version_info < (2, 16):
    raise ImportError(
        f"firstseen needs Scrapy 2.16 or later, and this is {scrapy.__version__}: "
        'install the package with its "scrapy" extra to upgrade'
    )

from ._addon import Addon

__all__ = ["Addon"]
