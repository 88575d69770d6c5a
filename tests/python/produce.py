"""Produces numbered records and reports which were acknowledged or failed."""

import os
import time
from functools import partial

from monitor import RunMonitor, start_thread, to_ranges

# Larger than any batch, so that a compressor never sees the same bytes twice.
FILLER_BYTES = 4 << 20


class ProducerDriver:
    def __init__(self, options, library):
        self.options = options
        self.monitor = RunMonitor(options, library.VERSION)
        self.producer = library.Producer(options, self.monitor)
        self.filler = (bytes if options.compressible else os.urandom)(FILLER_BYTES + options.size)
        self.sent = 0
        self.acked = []
        self.failed = []
        self.is_stopping = False

    def run(self):
        self.monitor.emit_started()
        sender = start_thread(self.send_all_records)
        self.monitor.wait_until_done(lambda: not sender.is_alive())
        self.is_stopping = True
        self.monitor.wait_until(lambda: not sender.is_alive(), self.options.drain_ms)
        acked, failed = to_ranges(self.acked), to_ranges(self.failed)
        # These clients do not count retries.
        self.monitor.emit_report(
            acked=acked, failed=failed, aborted=[], sent=self.sent, retries=None
        )

    def send_all_records(self):
        start = time.monotonic()
        while self.sent < self.options.records and not self.is_stopping:
            delay = 0
            if self.options.rate:
                delay = start + self.sent / self.options.rate - time.monotonic()
            if delay > 0:
                time.sleep(min(delay, 0.01))
            else:
                try:
                    self.send(self.sent)
                    self.sent += 1
                    if self.options.blocking:
                        self.producer.flush()
                except BufferError:
                    self.producer.poll(0.1)
            self.producer.poll(0)
        self.producer.flush()
        # A callback can come after the flush has returned.
        while len(self.acked) + len(self.failed) < self.sent:
            self.producer.poll(0.01)

    def send(self, sequence):
        size = self.options.size
        label = f"{self.options.tag}:{sequence}:".encode()
        start = sequence * size % FILLER_BYTES
        value = label + self.filler[start + len(label) : start + size]
        partitions = self.options.partitions or [None]
        partition = partitions[sequence % len(partitions)]
        on_ack, on_error = partial(self.handle_ack, sequence), partial(self.handle_error, sequence)
        self.producer.send(value, partition, on_ack, on_error)

    def handle_ack(self, sequence, partition):
        self.acked.append(sequence)
        self.monitor.record_progress(partition, self.options.size)

    def handle_error(self, sequence, error):
        self.failed.append(sequence)
        self.monitor.record_error(error)
