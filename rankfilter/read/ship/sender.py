"""Sends batches over OTLP/HTTP, as OpenTelemetry's variables say.

The SDK's exporter is no use here: it doesn't say what the server answered, and drops a batch after ten seconds.
"""

import email.utils
import gzip
import logging
import math
import os
import random
import time
import urllib.parse
from contextlib import suppress

import requests
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse
from opentelemetry.sdk.resources import OTELResourceDetector
from opentelemetry.util.re import parse_env_headers

from rankfilter.read.input.files import Note
from rankfilter.read.ship.entries import Entry

_PASSING = (429, 502, 503, 504)  # The specification's list of what is worth another try.
_OTHER_TRIES = 4  # For any other 5xx, which Loki also gives when it is only overloaded.
_LONGEST_PAUSE = 30.0
_PATH = "/v1/logs"


def setting(name: str) -> str:
    """The variable for logs beats that for all signals."""
    return next(
        filter(None, (os.environ.get(f"OTEL_EXPORTER_OTLP_{kind}{name}", "").strip() for kind in ("LOGS_", ""))), ""
    )


def url_of(endpoint: str | None) -> str:
    """Raises ValueError unless it is an http or https address."""
    url = os.environ.get("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT", "").strip() if endpoint is None else ""
    try:
        parts = urllib.parse.urlsplit(
            url or (setting("ENDPOINT") or "http://localhost:4318" if endpoint is None else endpoint)
        )
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError
    except ValueError:
        raise ValueError("the endpoint is no address like http://localhost:4318 or https://loki.example/otlp") from None
    return url or parts._replace(path=parts.path.rstrip("/").removesuffix(_PATH) + _PATH).geturl()


class Sender:
    """`patience` is how many seconds of outage it sits out. Its errors are ValueErrors, and hold no header."""

    def __init__(self, url: str, patience: float, note: Note) -> None:
        if setting("PROTOCOL") not in ("", "http/protobuf"):
            raise ValueError(
                f"OTEL_EXPORTER_OTLP_PROTOCOL: it is {setting('PROTOCOL')!r}; ship speaks only http/protobuf"
            )
        if setting("COMPRESSION") not in ("", "gzip", "none"):
            raise ValueError(
                f"OTEL_EXPORTER_OTLP_COMPRESSION: cannot read {setting('COMPRESSION')!r}; use gzip or none"
            )
        self.bytes_sent = self.rejected = 0
        self._url, self._patience, self._note = url, patience, note
        parts = urllib.parse.urlsplit(url)
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._timeout, headers = _timeout(), _headers()
        self._secrets = {
            word for value in (*headers.values(), parts.password or "") for word in (value, *value.split())
        }
        self._is_gzipped = setting("COMPRESSION") == "gzip"
        self._session = requests.Session()
        self._session.headers.update({**headers, "Content-Type": "application/x-protobuf", "User-Agent": "rankfilter"})
        self._session.headers.update({"Content-Encoding": "gzip"} if self._is_gzipped else {})
        certificate, key = setting("CLIENT_CERTIFICATE"), setting("CLIENT_KEY")
        self._session.cert = (certificate, key) if certificate and key else certificate or None
        self._resource = {"service.name": "rankfilter", **OTELResourceDetector().detect().attributes}

    def send(self, entries: list[Entry]) -> None:
        """Returns once the server has answered that it took them."""
        body = self._request(entries).SerializeToString()
        body = gzip.compress(body, 5) if self._is_gzipped else body
        began, pause, other_tries = time.monotonic(), 0.5, 0
        while True:
            response, trouble = self._post(body)
            if response is not None and 200 <= response.status_code < 300:
                if "html" in response.headers.get("Content-Type", ""):
                    raise ValueError(f"{self.name} answered with a web page; is that the collector's address?")
                self.bytes_sent += len(body)
                self._tell_of_rejections(response)
                return
            other_tries += response is not None and response.status_code not in _PASSING
            if response is not None and other_tries and (response.status_code < 500 and response.status_code != 429):
                raise ValueError(f"{self.name} refused the logs: {trouble}")
            wait = max(_retry_after(response), pause * random.uniform(0.8, 1.2))
            if other_tries >= _OTHER_TRIES or time.monotonic() + wait - began > self._patience:
                raise ValueError(f"cannot send to {self.name}: {trouble}. Run this again later; it goes on from here")
            self._note(f"cannot send to {self.name}: {trouble}; trying again")
            time.sleep(wait)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _request(self, entries: list[Entry]) -> ExportLogsServiceRequest:
        """Loki makes a stream of each resource's service.name and service.instance.id, so those must be few."""
        request = ExportLogsServiceRequest()
        streams: dict[str, dict[str, list[Entry]]] = {}
        for entry in entries:
            streams.setdefault(entry.stream, {}).setdefault(entry.logger, []).append(entry)
        for stream, by_logger in streams.items():
            resource_logs = request.resource_logs.add()
            for name, value in {"service.instance.id": stream[:1000], **self._resource}.items():
                resource_logs.resource.attributes.add(key=name).value.string_value = str(value)
            for logger, own in by_logger.items():
                scope_logs = resource_logs.scope_logs.add(log_records=[entry.message for entry in own])
                scope_logs.scope.name = logger[:1000]
        return request

    def _post(self, body: bytes) -> tuple[requests.Response | None, str]:
        """The answer if there was one, and what went wrong. A redirect would take the headers elsewhere."""
        try:
            verify = setting("CERTIFICATE") or True
            response = self._session.post(self._url, body, timeout=self._timeout, verify=verify, allow_redirects=False)
        except requests.exceptions.SSLError:
            raise ValueError(
                f"cannot make a secure connection to {self.name}; see OTEL_EXPORTER_OTLP_CERTIFICATE"
            ) from None
        except requests.Timeout:
            return None, f"no answer within {self._timeout:g} s"
        except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError):
            return None, "no connection"
        except (OSError, ValueError) as error:  # Its text may quote a header.
            raise ValueError(
                f"cannot send to {self.name} ({type(error).__name__}); check the OTEL_ variables"
            ) from None
        said = "".join(
            letter if letter.isprintable() else " " for letter in response.content[:4000].decode(errors="ignore")
        )
        return response, self._without_secrets(f"HTTP {response.status_code} {response.reason} {said.strip()}".strip())

    def _tell_of_rejections(self, response: requests.Response) -> None:
        """The specification forbids sending those again."""
        with suppress(DecodeError):
            partial = ExportLogsServiceResponse.FromString(response.content).partial_success
            self.rejected += partial.rejected_log_records
            if partial.rejected_log_records or partial.error_message:
                reason = self._without_secrets(partial.error_message or "it gave no reason")
                self._note(f"partial success: {self.name} rejected {partial.rejected_log_records} records: {reason}")

    def _without_secrets(self, text: str) -> str:
        """A server may quote the header that it didn't like."""
        for secret in sorted(filter(None, self._secrets), key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) > 3 else text
        return text[:500]


def _timeout() -> float:
    with suppress(ValueError):
        if 0 < (timeout := float(setting("TIMEOUT") or 10)) < math.inf:
            return timeout
    raise ValueError(f"OTEL_EXPORTER_OTLP_TIMEOUT: cannot read {setting('TIMEOUT')!r}; use a number of seconds")


def _headers() -> dict[str, str]:
    logging.getLogger("opentelemetry.util.re").disabled = True  # It would quote a header that it can't read.
    pairs = [pair for pair in setting("HEADERS").split(",") if pair.strip()]
    parsed = [parse_env_headers(pair, liberal=True) for pair in pairs]
    if not all(parsed):
        raise ValueError("OTEL_EXPORTER_OTLP_HEADERS: cannot read it; write name=value,other=value")
    return {name: value for headers in parsed for name, value in headers.items()}


def _retry_after(response: requests.Response | None) -> float:
    """In seconds. The header may also be a date."""
    value = response.headers.get("Retry-After", "") if response is not None else ""
    with suppress(TypeError, ValueError):
        wait = float(value) if value.isdecimal() else email.utils.parsedate_to_datetime(value).timestamp() - time.time()
        return min(wait, 3600.0)
    return 0.0
