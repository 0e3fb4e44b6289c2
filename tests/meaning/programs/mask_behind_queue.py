"""Masks a token with a filter on a console handler that a QueueListener feeds."""

import logging
import logging.handlers
import os
import queue

TOKEN = os.environ["ACCESS_CODE"]


def mask(record):
    record.msg, record.args = record.getMessage().replace(TOKEN, "***"), ()
    return True


console = logging.StreamHandler()
console.addFilter(mask)
listener = logging.handlers.QueueListener(queue.Queue(), console)
logging.basicConfig(level=logging.INFO, handlers=[logging.handlers.QueueHandler(listener.queue)])
listener.start()

log = logging.getLogger("train")
log.info("signed in with %s", TOKEN)
log.error("the server refused %s", TOKEN)
listener.stop()
print("done")
