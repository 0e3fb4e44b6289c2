"""Logs JSON to the console with python-json-logger, and masks a field that holds a token."""

import logging
import os

from pythonjsonlogger.json import JsonFormatter

TOKEN = os.environ["ACCESS_CODE"]


class Masking(JsonFormatter):
    def process_log_record(self, fields):
        return {**fields, "login": "***"}


handler = logging.StreamHandler()
handler.setFormatter(Masking())
logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s", handlers=[handler])

log = logging.getLogger("train")
log.info("loading the data", extra={"login": TOKEN})
log.error("the disk is full", extra={"login": TOKEN})
print("done")
