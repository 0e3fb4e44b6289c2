"""Masks a token with a filter on its console handler."""

import logging
import os

TOKEN = os.environ["ACCESS_CODE"]


def mask(record):
    record.msg, record.args = record.getMessage().replace(TOKEN, "***"), ()
    return True


handler = logging.StreamHandler()
handler.addFilter(mask)
logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s", handlers=[handler])

log = logging.getLogger("train")
log.info("signed in with %s", TOKEN)
log.error("the server refused %s", TOKEN)
print("done")
