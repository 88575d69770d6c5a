package weir;

import module java.base;
import com.fasterxml.jackson.core.JsonProcessingException;
import com.fasterxml.jackson.databind.ObjectMapper;
import org.apache.kafka.common.Metric;
import org.apache.kafka.common.MetricName;
import org.apache.kafka.common.errors.AuthenticationException;
import org.apache.kafka.common.utils.internals.AppInfoParser;

/** Decides when a driver stops, and writes its events to standard output. */
final class RunMonitor {
    private static final long PROGRESS_INTERVAL_MS = 20;
    private static final ObjectMapper JSON = new ObjectMapper();
    private static final Map<String, String> CONNECTION_METRICS = Map.of(
            "reauthentications", "successful-reauthentication-total",
            "failed_reauthentications", "failed-reauthentication-total",
            "connections_closed", "connection-close-total");

    private final Map<Integer, Progress> progress = new TreeMap<>();
    private final long durationMs;
    private volatile boolean isStdinClosed;
    private volatile boolean hasProgress;
    private volatile String loginFailure;

    private record Progress(long atMs, long records, long bytes) {
        Progress plus(Progress other) {
            return new Progress(atMs, records + other.records, bytes + other.bytes);
        }
    }

    RunMonitor(Options options) {
        durationMs = options.getLong("duration-ms", Long.MAX_VALUE);
        startThread(() -> {
            try {
                System.in.readAllBytes();
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
            isStdinClosed = true;
        });
    }

    static Thread startThread(Runnable task) {
        Thread thread = new Thread(task);
        thread.start();
        return thread;
    }

    void emitStarted() {
        emitEvent("started", Map.of("at_ms", System.currentTimeMillis()));
    }

    /** Emits progress until {@code isDone}, --duration-ms, the end of standard input or a fatal login failure. */
    void waitUntil(BooleanSupplier isDone) throws InterruptedException {
        waitUntil(() -> isStdinClosed || hasFatalLoginFailure() || isDone.getAsBoolean(), durationMs);
    }

    void waitUntil(BooleanSupplier isDone, long timeoutMs) throws InterruptedException {
        long start = System.nanoTime();
        while (!isDone.getAsBoolean() && (System.nanoTime() - start) / 1_000_000 < timeoutMs) {
            Thread.sleep(PROGRESS_INTERVAL_MS);
            flushProgress();
        }
    }

    void recordLoginFailure(Exception error) {
        for (Throwable cause = error; cause != null && loginFailure == null; cause = cause.getCause()) {
            if (cause instanceof AuthenticationException) {
                loginFailure = cause.getMessage();
            }
        }
    }

    /** A login failure is fatal only before the first record, since a client may recover from a later one. */
    boolean hasFatalLoginFailure() {
        return loginFailure != null && !hasProgress;
    }

    synchronized void recordProgress(int partition, int bytes) {
        hasProgress = true;
        progress.merge(partition, new Progress(System.currentTimeMillis(), 1, bytes), Progress::plus);
    }

    void emitReport(Map<String, Object> fields) {
        flushProgress();
        fields.put("login_failure", loginFailure);
        fields.put("version", AppInfoParser.getVersion());
        emitEvent("report", fields);
    }

    private synchronized void flushProgress() {
        progress.forEach((partition, sum) -> emitEvent(
                "progress",
                Map.of("at_ms", sum.atMs, "partition", partition, "records", sum.records, "bytes", sum.bytes)));
        progress.clear();
    }

    private static void emitEvent(String event, Map<String, Object> fields) {
        Map<String, Object> line = new HashMap<>(fields);
        line.put("event", event);
        try {
            System.out.println(JSON.writeValueAsString(line));
        } catch (JsonProcessingException error) {
            throw new UncheckedIOException(error);
        }
    }

    /** Returns the set bits as half-open ranges. */
    static List<int[]> toRanges(BitSet bits) {
        List<int[]> ranges = new ArrayList<>();
        int start = bits.nextSetBit(0);
        while (start >= 0) {
            int end = bits.nextClearBit(start);
            ranges.add(new int[] {start, end});
            start = bits.nextSetBit(end);
        }
        return ranges;
    }

    /** Returns the report fields of {@code CONNECTION_METRICS}, summed over {@code clients}. */
    static Map<String, Object> sumConnectionMetrics(List<Map<MetricName, ? extends Metric>> clients) {
        Map<String, Object> totals = new HashMap<>();
        CONNECTION_METRICS.forEach((field, name) -> totals.put(
                field, clients.stream().mapToLong(metrics -> (long) readMetric(metrics, name)).sum()));
        return totals;
    }

    /** Returns the client metric {@code name}, or 0 if it has no samples. */
    static double readMetric(Map<MetricName, ? extends Metric> metrics, String name) {
        return metrics.values().stream()
                .filter(metric -> metric.metricName().name().equals(name))
                .mapToDouble(metric -> ((Number) metric.metricValue()).doubleValue())
                .filter(Double::isFinite)
                .max()
                .orElse(0);
    }
}
