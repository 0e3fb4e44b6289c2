"""Logs its own crash from sys.excepthook, through a formatter that masks a token."""

import logging
import os
import sys

TOKEN = os.environ["ACCESS_CODE"]


class Masking(logging.Formatter):
    def format(self, record):
        return super().format(record).replace(TOKEN, "***")


handler = logging.StreamHandler()
handler.setFormatter(Masking())
logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s", handlers=[handler])

log = logging.getLogger("train")
sys.excepthook = lambda *exc_info: log.critical("crashed: %s", exc_info[1], exc_info=exc_info)
raise ConnectionError(f"no access for {TOKEN}")
