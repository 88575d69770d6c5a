// Decides when a driver stops, and writes its events to standard output.

const { setTimeout: sleep } = require("node:timers/promises");
const { version } = require("kafkajs/package.json");

const PROGRESS_INTERVAL_MS = 20;

class RunMonitor {
  progress = new Map();
  errors = {};

  constructor(options) {
    this.durationMs = options["duration-ms"];
    process.stdin.resume();
  }

  emitStarted() {
    emitEvent("started", { at_ms: Date.now() });
  }

  /** Emits progress until `isDone`, --duration-ms or the end of standard input. */
  waitUntilDone(isDone) {
    return this.waitUntil(() => isDone() || process.stdin.readableEnded, this.durationMs);
  }

  async waitUntil(isDone, timeoutMs) {
    const deadline = performance.now() + timeoutMs;
    while (!isDone() && performance.now() < deadline) {
      await sleep(PROGRESS_INTERVAL_MS);
      this.flushProgress();
    }
  }

  recordProgress(partition, bytes) {
    const sum = this.progress.getOrInsert(partition, { at_ms: Date.now(), records: 0, bytes: 0 });
    sum.records++;
    sum.bytes += bytes;
  }

  recordError({ name }) {
    this.errors[name] = (this.errors[name] ?? 0) + 1;
  }

  flushProgress() {
    this.progress.forEach((sum, partition) => emitEvent("progress", { partition, ...sum }));
    this.progress.clear();
  }

  emitReport(fields) {
    this.flushProgress();
    emitEvent("report", { ...fields, errors: this.errors, version });
  }
}

function emitEvent(event, fields) {
  console.log(JSON.stringify({ event, ...fields }));
}

/** Returns `numbers` as half-open ranges. */
function toRanges(numbers) {
  const ranges = [];
  for (const number of [...numbers].sort((a, b) => a - b)) {
    if (ranges.at(-1)?.[1] === number) ranges.at(-1)[1]++;
    else ranges.push([number, number + 1]);
  }
  return ranges;
}

module.exports = { RunMonitor, toRanges };
