"""Masks a token in the format function of loguru's console sink."""

import os
import sys

from loguru import logger

TOKEN = os.environ["ACCESS_CODE"]


def masked_format(record):
    record["extra"]["masked"] = record["message"].replace(TOKEN, "***")
    return "{level} {extra[masked]}\n"


logger.remove()
logger.add(sys.stderr, level="INFO", format=masked_format)
logger.info("signed in with {}", TOKEN)
logger.error("the server refused {}", TOKEN)
print("done")
