"""Masks a token in tracebacks alone, by overriding formatException."""

import logging
import os

TOKEN = os.environ["ACCESS_CODE"]


class Masking(logging.Formatter):
    def formatException(self, exc_info):
        return super().formatException(exc_info).replace(TOKEN, "***")


handler = logging.StreamHandler()
handler.setFormatter(Masking())
logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s", handlers=[handler])

log = logging.getLogger("train")
try:
    raise ConnectionError(f"no access for {TOKEN}")
except ConnectionError:
    log.exception("the upload failed")
print("done")
