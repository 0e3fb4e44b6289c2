"""Keeps a token in a subclass of str that prints as stars."""

import logging
import os


class Secret(str):
    def __str__(self):
        return "***"


TOKEN = Secret(os.environ["ACCESS_CODE"])
logging.basicConfig(level=logging.INFO)

log = logging.getLogger("train")
log.info("signed in with %s", TOKEN)
log.error("the server refused %s", TOKEN)
print("done")
