"""Uses uvicorn's logging config, and masks a token among the arguments that its access formatter unpacks."""

import logging
import os

import uvicorn

TOKEN = os.environ["ACCESS_CODE"]


def mask(record):
    client, method, path, version, status = record.args
    record.args = client, method, path.replace(TOKEN, "***"), version, status
    return True


uvicorn.Config("service:app")  # This applies the logging config, and opens no socket.
access = logging.getLogger("uvicorn.access")
access.handlers[0].addFilter(mask)

access.info('%s - "%s %s HTTP/%s" %d', "127.0.0.1:5000", "GET", f"/status?code={TOKEN}", "1.1", 200)
logging.getLogger("uvicorn.error").error("the disk is full")
print("done")
