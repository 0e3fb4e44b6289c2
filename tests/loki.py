"""A stand-in for Loki's OTLP endpoint with its default limits. It is not Loki, and shares no code with `ship`.

Its rules and the words of its errors follow grafana/loki at 65e30f84, whose files the docstrings name.
It has no rate limits, and no limit on streams; a test can script those answers.
"""

import collections
import re
import time
from typing import NamedTuple

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

SECOND = 10**9
HOUR = 3600 * SECOND
INDEXED = ("service.name", "service.namespace", "service.instance.id")


class Line(NamedTuple):
    time: int
    text: str
    metadata: tuple[tuple[str, str], ...]

    def get(self, name):
        return dict(self.metadata).get(name)


class BadNameError(Exception):
    pass


class Loki:
    def __init__(self):
        self.streams = collections.defaultdict(dict)  # Each has its lines as keys, in the order of their arrival.
        self.allows_metadata = True
        self.repeats = self.refused = 0

    @property
    def lines(self):
        """Without rankfilter's own notes."""
        return [line for lines in self.streams.values() for line in lines if line.get("scope_name") != "rankfilter"]

    @property
    def texts(self):
        return [line.text for line in self.lines]

    def push(self, data):
        """The status and the body of the answer (distributor/distributor.go, ingester/instance.go)."""
        try:
            streams = streams_in(ExportLogsServiceRequest.FromString(data))
        except BadNameError as error:
            return failure(400, f'normalization for label name "{error}" resulted in invalid name')
        if not streams:
            return failure(422, "error at least one valid stream is required for ingestion")
        invalid, ingesters_error = collections.Counter(), None
        for labels, lines in streams.items():
            faults = [self.fault_of(labels, line) for line in lines]
            invalid.update(filter(None, faults))
            if valid := [line for line, fault in zip(lines, faults, strict=True) if not fault]:
                ingesters_error = self.store(labels, valid)  # That of an earlier stream is forgotten.
        self.refused += invalid.total()
        if ingesters_error:
            return failure(400, ingesters_error)
        if invalid.total() > 1:
            return failure(400, "; ".join(f"{count} errors like: {fault}" for fault, count in invalid.items()))
        return failure(400, *invalid) if invalid else (204, b"")

    def fault_of(self, labels, line):
        """distributor/validator.go and validation/limits.go."""
        size = sum(len(name) + len(value.encode()) for name, value in line.metadata)
        if any(len(value.encode()) > 2048 for _, value in labels):
            return f"stream '{labels}' has label value too long"
        if line.time < time.time_ns() - 7 * 24 * HOUR:
            return f"entry for stream '{labels}' has timestamp too old: {line.time // SECOND}"
        if line.time > time.time_ns() + 600 * SECOND:
            return f"entry for stream '{labels}' has timestamp too new: {line.time // SECOND}"
        if len(line.text.encode()) > 256 << 10:
            return f"max entry size '262144' bytes exceeded for stream '{labels}'"
        if not self.allows_metadata:
            return f"stream '{labels}' includes structured metadata, but this feature is disallowed"
        if size > 64 << 10:
            return f"stream '{labels}' has structured metadata too large: '{size}' bytes"
        if len(line.metadata) > 128:
            return f"stream '{labels}' has too many structured metadata labels: '{len(line.metadata)}'"
        return None

    def store(self, labels, lines):
        """ingester/stream.go and chunkenc/unordered.go. Only a line that is equal in everything is a repeat."""
        stored, behind = self.streams[labels], []
        newest = max((line.time for line in stored), default=0)
        for line in lines:
            if line.time < newest - HOUR:
                behind.append(f"entry with timestamp {line.time} ignored, reason: 'entry too far behind',\n")
                continue
            self.repeats += line in stored
            stored[line], newest = None, max(newest, line.time)
        self.refused += len(behind)
        total = f"user 'fake', total ignored: {len(behind)} out of {len(lines)} for stream: {labels}"
        return "".join(behind[:10]) + total if behind else None


def streams_in(request):
    """loghttp/push/otlp.go. A stream's lines are in the order of their scopes."""
    streams = collections.defaultdict(list)
    for resource_logs in request.resource_logs:
        attributes = resource_logs.resource.attributes
        labels = tuple(sorted(pairs(own for own in attributes if own.key in INDEXED)))
        shared = pairs(own for own in attributes if own.key not in INDEXED)
        for scope_logs in resource_logs.scope_logs:
            for record in scope_logs.log_records:
                streams[labels].append(line_of(record, [*shared, ("scope_name", scope_logs.scope.name)]))
    return streams


def line_of(record, shared):
    """loghttp/push/otlplabels/labels.go."""
    metadata = [*pairs(record.attributes), *shared]
    if record.time_unix_nano and record.observed_time_unix_nano:
        metadata.append(("observed_timestamp", str(record.observed_time_unix_nano)))
    if record.severity_number:
        metadata += [("severity_number", str(record.severity_number)), ("severity_text", record.severity_text)]
    when = record.time_unix_nano or record.observed_time_unix_nano or time.time_ns()
    return Line(when, record.body.string_value, tuple(metadata))


def pairs(attributes):
    return [(label_name(own.key), str(getattr(own.value, own.value.WhichOneof("value")))) for own in attributes]


def label_name(key):
    """prometheus/otlptranslator's label_namer.go."""
    name = "_".join(re.split("[^0-9A-Za-z]+", key))
    if set(name) <= {"_"}:
        raise BadNameError(key)
    return f"key_{name}" if name[0].isdigit() else name


def failure(status, text):
    """As a google.rpc.Status: field 2, its length in groups of seven bits, and the text (loghttp/push/push.go)."""
    body, length = bytearray(b"\x12"), len(text.encode())
    while length > 127:
        body.append(length & 127 | 128)
        length >>= 7
    return status, bytes([*body, length]) + text.encode()
