"""Masks a token with a LogRecord subclass, whose msg and args still hold it."""

import logging
import os

TOKEN = os.environ["ACCESS_CODE"]


class MaskedRecord(logging.LogRecord):
    def getMessage(self):
        return super().getMessage().replace(TOKEN, "***")


logging.setLogRecordFactory(MaskedRecord)
logging.basicConfig(level=logging.INFO)

log = logging.getLogger("train")
log.info("signed in with %s", TOKEN)
log.error("the server refused %s", TOKEN)
print("done")
