"""Masks a token in tracebacks with a filter that fills in exc_text and leaves the exception as it is."""

import logging
import os

TOKEN = os.environ["ACCESS_CODE"]


def mask(record):
    if record.exc_info:
        record.exc_text = logging.Formatter().formatException(record.exc_info).replace(TOKEN, "***")
    return True


handler = logging.StreamHandler()
handler.addFilter(mask)
logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s", handlers=[handler])

log = logging.getLogger("train")
try:
    raise ConnectionError(f"no access for {TOKEN}")
except ConnectionError:
    log.exception("the upload failed")
print("done")
