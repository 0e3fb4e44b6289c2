"""Reads a server's answer: what it says, how many entries it refused, and how long to wait."""

import re
from contextlib import suppress
from typing import NamedTuple

import requests
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsPartialSuccess, ExportLogsServiceResponse
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

_LONGEST_WAIT = 3600.0
# Loki's words, where it has stored a request's other entries.
_LOKIS_COUNT = re.compile(r"total ignored: (\d+) out of |(\d+) errors like: ")
_LOKIS_ONE_ENTRY = re.compile(r"(?:entry for |max entry size '\d+' bytes exceeded for )?stream '")


class Refusal(NamedTuple):
    entries: int
    reason: str


def text_of(response: requests.Response) -> str:
    """The protocol's errors are a google.rpc.Status, which has its message where a partial success has."""
    with suppress(DecodeError):
        if message := ExportLogsPartialSuccess.FromString(response.content).error_message:
            return message
    return response.content.decode(errors="ignore")


def is_web_page(response: requests.Response) -> bool:
    return "html" in response.headers.get("Content-Type", "")


def partial_success(response: requests.Response) -> Refusal:
    """What a server that answered with success has left out. It may also warn, and leave out nothing."""
    try:
        partial = ExportLogsServiceResponse.FromString(response.content).partial_success
    except DecodeError:
        return Refusal(0, "")
    return Refusal(max(0, partial.rejected_log_records), partial.error_message)


def refused_by_loki(response: requests.Response) -> Refusal | None:
    """Loki has no partial success. It stores what is valid, and answers 400 with a count of the rest."""
    text = text_of(response)
    if counts := _LOKIS_COUNT.findall(text):
        return Refusal(sum(int(ignored or alike) for ignored, alike in counts), text)
    return Refusal(1, text) if _LOKIS_ONE_ENTRY.match(text) else None


def retry_after(response: requests.Response) -> float:
    """In seconds; 0 if it doesn't say."""
    try:
        return min(Retry().parse_retry_after(response.headers.get("Retry-After", "0")), _LONGEST_WAIT)
    except (InvalidHeader, ValueError, OverflowError):
        return 0.0
