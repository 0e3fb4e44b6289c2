"""Masks a token in every value of an event, with a processor in structlog's ProcessorFormatter."""

import logging
import os

import structlog

TOKEN = os.environ["ACCESS_CODE"]


def mask(logger, method, event):
    return {key: str(value).replace(TOKEN, "***") for key, value in event.items()}


structlog.configure(
    processors=[structlog.stdlib.add_log_level, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
    logger_factory=structlog.stdlib.LoggerFactory(),
)
processors = [structlog.stdlib.ProcessorFormatter.remove_processors_meta, mask, structlog.processors.KeyValueRenderer()]
handler = logging.StreamHandler()
handler.setFormatter(structlog.stdlib.ProcessorFormatter(processors=processors))
logging.basicConfig(level=logging.INFO, handlers=[handler])

log = structlog.get_logger("train")
log.info(f"signed in with {TOKEN}", code=TOKEN)
log.error(f"the server refused {TOKEN}", code=TOKEN)
print("done")
