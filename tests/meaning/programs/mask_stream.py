"""Masks a token in a wrapper around stderr, which its console handler writes to."""

import logging
import os
import sys

TOKEN = os.environ["ACCESS_CODE"]


class MaskingStream:
    def write(self, text):
        return sys.stderr.write(text.replace(TOKEN, "***"))

    def __getattr__(self, name):
        return getattr(sys.stderr, name)


handler = logging.StreamHandler(MaskingStream())
logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s", handlers=[handler])

log = logging.getLogger("train")
log.info("signed in with %s", TOKEN)
log.error("the server refused %s", TOKEN)
try:
    raise ConnectionError(f"no access for {TOKEN}")
except ConnectionError:
    log.exception("the upload failed")
print("done")
