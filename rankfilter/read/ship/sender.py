"""Sends batches over OTLP/HTTP, as OpenTelemetry's variables say.

The SDK's exporter is no use here: it doesn't say what the server answered, and drops a batch after ten seconds.
"""

import gzip
import itertools
import logging
import math
import os
import random
import time
import urllib.parse
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter

import requests
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.sdk.resources import OTELResourceDetector
from opentelemetry.util.re import parse_env_headers

from rankfilter.read.input.files import Note
from rankfilter.read.ship import answers
from rankfilter.read.ship.answers import Refusal
from rankfilter.read.ship.names import spelled
from rankfilter.read.ship.streams import Batch
from rankfilter.signs.secrets import HIDDEN

_TEMPORARY = (429, 502, 503, 504)  # The specification's list of what is worth another try.
_INVALID, _TOO_LARGE = 400, 413
_OTHER_TRIES = 4  # For any other 5xx, which Loki also gives when it is only overloaded.
_LONGEST_PAUSE = 30.0
_PATH = "/v1/logs"
_INSTANCE = "service.instance.id"


def _setting(name: str) -> str:
    """The variable for logs beats that for all signals."""
    for_logs, for_all = (os.environ.get(f"OTEL_EXPORTER_OTLP_{kind}{name}", "").strip() for kind in ("LOGS_", ""))
    return for_logs or for_all


def url_of(endpoint: str | None) -> str:
    """Raises ValueError unless it is an http or https address."""
    # The variable for logs is used as it is. The other addresses get the protocol's path.
    whole_url = os.environ.get("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT", "").strip() if endpoint is None else ""
    if endpoint is None:
        endpoint = _setting("ENDPOINT") or "http://localhost:4318"
    try:
        parts = urllib.parse.urlsplit(endpoint)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError
    except ValueError:
        raise ValueError("the endpoint is no address like http://localhost:4318 or https://loki.example/otlp") from None
    return whole_url or parts._replace(path=parts.path.rstrip("/").removesuffix(_PATH) + _PATH).geturl()


class Sender:
    """`patience` is how many seconds of outage it sits out. Its errors are ValueErrors, and hold no header."""

    def __init__(self, url: str, patience: float, note: Note) -> None:
        protocol, compression = _setting("PROTOCOL"), _setting("COMPRESSION")
        if protocol not in ("", "http/protobuf"):
            raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL: it is {protocol!r}; ship speaks only http/protobuf")
        if compression not in ("", "gzip", "none"):
            raise ValueError(f"OTEL_EXPORTER_OTLP_COMPRESSION: cannot read {compression!r}; use gzip or none")
        self.bytes_sent = 0
        self._url, self._patience, self._note = url, patience, note
        parts = urllib.parse.urlsplit(url)
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._timeout, headers = _timeout(), _headers()
        self._secrets = _secrets_among([*headers.values(), parts.password or ""])
        self._is_gzipped = compression == "gzip"
        self._session = requests.Session()
        self._session.headers.update({**headers, "Content-Type": "application/x-protobuf", "User-Agent": "rankfilter"})
        if self._is_gzipped:
            self._session.headers["Content-Encoding"] = "gzip"
        if certificate := _setting("CLIENT_CERTIFICATE"):
            key = _setting("CLIENT_KEY")
            self._session.cert = (certificate, key) if key else certificate
        given = {spelled(name): str(value) for name, value in OTELResourceDetector().detect().attributes.items()}
        self._instance = given.pop(_INSTANCE, "")
        self._resource = {"service.name": "rankfilter", **given}

    def send(self, batch: Batch) -> int:
        """Returns the number of entries that the server refused, once it has answered for all of them."""
        refusals = list(self._refusals(batch))
        refused = min(sum(refusal.entries for refusal in refusals), len(batch.entries))
        reason = self._fit_to_show(next((refusal.reason for refusal in refusals if refusal.reason), ""))
        if refused:
            self._note(f"{self.name} refused {refused:,} of {len(batch.entries):,} entries: {reason or 'no reason'}")
        elif reason:
            self._note(f"{self.name} warns: {reason}")
        return refused

    def _refusals(self, batch: Batch) -> Iterator[Refusal]:
        """A batch that is refused as a whole is sent in halves, until each bad entry stands alone."""
        stream, entries = batch
        response = self._answer_to(batch)
        if 200 <= response.status_code < 300:
            if answers.is_web_page(response):
                raise ValueError(f"{self.name} answered with a web page; is that the collector's address?")
            yield answers.partial_success(response)
        elif response.status_code == _INVALID and (refusal := answers.refused_by_loki(response)):
            yield refusal
        elif not self._is_about_entries(response, stream):
            raise ValueError(f"{self.name} refused the logs: {self._trouble_in(response)}")
        elif len(entries) == 1:
            yield Refusal(1, self._trouble_in(response))
        else:
            yield from self._refusals(Batch(stream, entries[: len(entries) // 2]))
            yield from self._refusals(Batch(stream, entries[len(entries) // 2 :]))

    def _is_about_entries(self, response: requests.Response, stream: str) -> bool:
        """It is not, if a request without any entries gets the same status."""
        status = response.status_code
        return status in (_INVALID, _TOO_LARGE) and self._answer_to(Batch(stream, [])).status_code != status

    def _answer_to(self, batch: Batch) -> requests.Response:
        """Sends the same bytes until there is an answer that another try would not change."""
        body = self._request(batch).SerializeToString()
        body = gzip.compress(body, 5) if self._is_gzipped else body
        began, pause, other_tries = time.monotonic(), 0.5, 0
        while True:
            answer, wait = self._post(body), pause * random.uniform(0.8, 1.2)
            if isinstance(answer, str):
                trouble = answer
            elif answer.status_code in _TEMPORARY or answer.status_code >= 500:
                trouble, wait = self._trouble_in(answer), max(wait, answers.retry_after(answer))
                if answer.status_code not in _TEMPORARY:
                    other_tries += 1
            else:
                self.bytes_sent += len(body)
                return answer
            if other_tries >= _OTHER_TRIES or time.monotonic() + wait - began > self._patience:
                raise ValueError(f"cannot send to {self.name}: {trouble}. Run this again later; it goes on from here")
            self._note(f"cannot send to {self.name}: {trouble}; trying again")
            time.sleep(wait)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _request(self, batch: Batch) -> ExportLogsServiceRequest:
        """Loki makes a stream of each resource's service.name and service.instance.id."""
        request = ExportLogsServiceRequest()
        resource_logs = request.resource_logs.add()
        instance = f"{self._instance}/{batch.stream}" if self._instance else batch.stream
        for name, value in {**self._resource, _INSTANCE: instance}.items():
            resource_logs.resource.attributes.add(key=name).value.string_value = value
        # A logger gets a new scope each time that it speaks again. One for all its entries would upset their order.
        for logger, entries in itertools.groupby(batch.entries, attrgetter("logger")):
            resource_logs.scope_logs.add(log_records=[entry.message for entry in entries]).scope.name = logger
        return request

    def _post(self, body: bytes) -> requests.Response | str:
        """The answer, or why there was none. A redirect would take the headers elsewhere."""
        try:
            verify = _setting("CERTIFICATE") or True
            return self._session.post(self._url, body, timeout=self._timeout, verify=verify, allow_redirects=False)
        except requests.exceptions.SSLError:
            raise ValueError(
                f"cannot make a secure connection to {self.name}; see OTEL_EXPORTER_OTLP_CERTIFICATE"
            ) from None
        except requests.Timeout:
            return f"no answer within {self._timeout:g} s"
        except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError):
            return "no connection"
        except (OSError, ValueError) as error:  # Its text may quote a header.
            raise ValueError(
                f"cannot send to {self.name} ({type(error).__name__}); check the OTEL_ variables"
            ) from None

    def _trouble_in(self, response: requests.Response) -> str:
        return self._fit_to_show(f"HTTP {response.status_code} {response.reason} {answers.text_of(response)}")

    def _fit_to_show(self, text: str) -> str:
        """As one short line. A server may quote the header that it didn't like."""
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        return "".join(letter if letter.isprintable() else " " for letter in text[:500]).strip()


def _secrets_among(values: list[str]) -> list[str]:
    """Each value and each of its words, the longest first. Hiding a very short one would only garble the text."""
    words = {word for value in values for word in (value, *value.split()) if len(word) > 3}
    return sorted(words, key=len, reverse=True)


def _timeout() -> float:
    with suppress(ValueError):
        if 0 < (timeout := float(_setting("TIMEOUT") or 10)) < math.inf:
            return timeout
    raise ValueError(f"OTEL_EXPORTER_OTLP_TIMEOUT: cannot read {_setting('TIMEOUT')!r}; use a number of seconds")


def _headers() -> dict[str, str]:
    logging.getLogger("opentelemetry.util.re").disabled = True  # It would quote a header that it can't read.
    pairs = [pair for pair in _setting("HEADERS").split(",") if pair.strip()]
    parsed = [parse_env_headers(pair, liberal=True) for pair in pairs]
    if not all(parsed):
        raise ValueError("OTEL_EXPORTER_OTLP_HEADERS: cannot read it; write name=value,other=value")
    return {name: value for headers in parsed for name, value in headers.items()}
