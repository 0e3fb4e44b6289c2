"""Masks a token in the format method of its console handler."""

import logging
import os

TOKEN = os.environ["ACCESS_CODE"]


class Masking(logging.StreamHandler):
    def format(self, record):
        return super().format(record).replace(TOKEN, "***")


handler = Masking()
logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s", handlers=[handler])

log = logging.getLogger("train")
log.info("signed in with %s", TOKEN)
log.error("the server refused %s", TOKEN)
try:
    raise ConnectionError(f"no access for {TOKEN}")
except ConnectionError:
    log.exception("the upload failed")
print("done")
