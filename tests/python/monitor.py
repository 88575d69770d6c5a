"""Decides when a driver stops, and writes its events to standard output."""

import json
import os
import threading
import time
from collections import Counter

PROGRESS_INTERVAL_SECONDS = 0.02


class RunMonitor:
    def __init__(self, options, version):
        self.version = version
        self.duration_ms = options.duration_ms
        self.lock = threading.Lock()
        self.progress = {}
        self.throttles_ms = []
        self.errors = Counter()
        self.has_progress = False
        self.login_failure = None
        self.stdin_reader = start_thread(read_until_closed)

    def emit_started(self):
        emit_event("started", at_ms=now_ms())

    def wait_until_done(self, is_done):
        """Emits progress until `is_done`, --duration-ms or an interruption."""
        self.wait_until(lambda: is_done() or self.is_interrupted(), self.duration_ms)

    def is_interrupted(self):
        # A login failure is fatal only before the first record: a client may recover later.
        has_fatal_login_failure = self.login_failure is not None and not self.has_progress
        return has_fatal_login_failure or not self.stdin_reader.is_alive()

    def wait_until(self, is_done, timeout_ms):
        deadline = time.monotonic() + timeout_ms / 1000
        while not is_done() and time.monotonic() < deadline:
            time.sleep(PROGRESS_INTERVAL_SECONDS)
            self.flush_progress()

    def record_progress(self, partition, size):
        with self.lock:
            self.has_progress = True
            if partition not in self.progress:
                self.progress[partition] = {"at_ms": now_ms(), "records": 0, "bytes": 0}
            self.progress[partition]["records"] += 1
            self.progress[partition]["bytes"] += size

    def record_error(self, name):
        with self.lock:
            self.errors[name] += 1

    def flush_progress(self):
        with self.lock:
            progress, self.progress = self.progress, {}
        for partition, sums in progress.items():
            emit_event("progress", partition=partition, **sums)

    def emit_report(self, **fields):
        self.flush_progress()
        with self.lock:
            errors = dict(self.errors)
        throttles = list(self.throttles_ms) or [0]
        average = sum(throttles) / len(throttles)
        emit_event(
            "report",
            errors=errors,
            version=self.version,
            login_failure=self.login_failure,
            throttle_avg_ms=average,
            throttle_max_ms=max(throttles),
            **fields,
        )


def start_thread(task, *args):
    thread = threading.Thread(target=task, args=args, daemon=True)
    thread.start()
    return thread


def read_until_closed():
    while os.read(0, 1024):
        pass


def now_ms():
    return time.time_ns() // 1_000_000


def emit_event(event, **fields):
    print(json.dumps({"event": event, **fields}), flush=True)


def to_ranges(numbers):
    """Returns `numbers` as half-open ranges."""
    ranges = []
    for number in sorted(numbers):
        if ranges and ranges[-1][1] == number:
            ranges[-1][1] += 1
        else:
            ranges.append([number, number + 1])
    return ranges
