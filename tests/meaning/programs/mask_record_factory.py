"""Masks a token in every record as it is made, with a record factory."""

import logging
import os

TOKEN = os.environ["ACCESS_CODE"]
make_record = logging.getLogRecordFactory()


def make_masked_record(*args, **kwargs):
    record = make_record(*args, **kwargs)
    record.msg, record.args = record.getMessage().replace(TOKEN, "***"), ()
    if record.exc_info:
        record.exc_text = logging.Formatter().formatException(record.exc_info).replace(TOKEN, "***")
        record.exc_info = None
    return record


logging.setLogRecordFactory(make_masked_record)
logging.basicConfig(level=logging.INFO)

log = logging.getLogger("train")
log.info("signed in with %s", TOKEN)
log.error("the server refused %s", TOKEN)
try:
    raise ConnectionError(f"no access for {TOKEN}")
except ConnectionError:
    log.exception("the upload failed")
print("done")
