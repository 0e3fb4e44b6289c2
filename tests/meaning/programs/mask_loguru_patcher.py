"""Masks a token with a loguru patcher."""

import os

from loguru import logger

TOKEN = os.environ["ACCESS_CODE"]


def mask(record):
    record["message"] = record["message"].replace(TOKEN, "***")


logger.configure(patcher=mask)
logger.info("signed in with {}", TOKEN)
logger.error("the server refused {}", TOKEN)
print("done")
