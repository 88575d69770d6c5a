package weir;

import module java.base;

/** Detects duplicates, gaps and reordering. A reader is a consumer group, or one consumer without a group. */
final class DeliveryTracker {
    private static final int MAX_LABEL_BYTES = 128;

    private record ProducerKey(int readerId, String tag) {}

    private record PartitionKey(int readerId, int partition) {}

    private record OrderingKey(ProducerKey producerKey, int partition) {}

    private final Map<ProducerKey, BitSet> deliveredSequences = new HashMap<>();
    private final Map<PartitionKey, Long> lastOffset = new HashMap<>();
    private final Map<OrderingKey, Integer> lastSequence = new HashMap<>();
    private final Map<String, Long> counts = new HashMap<>();
    private final Map<String, Integer> errors = new HashMap<>();

    DeliveryTracker() {
        for (String name : "records bytes duplicates gaps reordered assigned revoked lost".split(" ")) {
            counts.put(name, 0L);
        }
    }

    synchronized void recordDelivery(int readerId, int partition, long offset, byte[] value) {
        int labelLength = Math.min(value.length, MAX_LABEL_BYTES);
        String[] label = new String(value, 0, labelLength, StandardCharsets.ISO_8859_1).split(":", 3);
        ProducerKey producerKey = new ProducerKey(readerId, label[0]);
        int sequence = Integer.parseInt(label[1]);
        incrementCounter("records");
        counts.merge("bytes", (long) value.length, Long::sum);

        Long previousOffset = lastOffset.put(new PartitionKey(readerId, partition), offset);
        if (previousOffset != null && offset > previousOffset + 1) {
            incrementCounter("gaps");
        }
        BitSet sequences = deliveredSequences.computeIfAbsent(producerKey, _ -> new BitSet());
        if (sequences.get(sequence)) {
            incrementCounter("duplicates");
            return;
        }
        sequences.set(sequence);
        Integer previousSequence = lastSequence.put(new OrderingKey(producerKey, partition), sequence);
        if (previousSequence != null && sequence < previousSequence) {
            incrementCounter("reordered");
        }
    }

    synchronized void incrementCounter(String name) {
        counts.merge(name, 1L, Long::sum);
    }

    synchronized void recordError(Exception error) {
        errors.merge(error.getClass().getSimpleName(), 1, Integer::sum);
    }

    synchronized long countDistinctRecords() {
        return counts.get("records") - counts.get("duplicates");
    }

    synchronized Map<String, Object> buildReport() {
        Map<String, BitSet> byTag = new HashMap<>();
        deliveredSequences.forEach((key, bits) -> byTag.computeIfAbsent(key.tag(), _ -> new BitSet()).or(bits));
        Map<String, Object> sequences = new HashMap<>();
        byTag.forEach((tag, bits) -> sequences.put(tag, RunMonitor.toRanges(bits)));

        Map<String, Object> report = new HashMap<>(counts);
        report.put("sequences", sequences);
        report.put("errors", Map.copyOf(errors));
        return report;
    }
}
