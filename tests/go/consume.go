package main

import (
	"context"
	"log"
	"time"
)

// Time allowed to commit and leave the group. A throttled consumer may not close within it.
const closeTimeout = 5 * time.Second

// A consumerFunc consumes as a member of a group until ctx is cancelled, and then leaves the group.
type consumerFunc func(ctx context.Context, opts *options, tracker *deliveryTracker)

// A deliveryTracker detects duplicates, gaps and reordering. It ignores rebalances and errors after ctx is cancelled.
type deliveryTracker struct {
	ctx          context.Context
	monitor      *runMonitor
	counts       map[string]int
	delivered    map[string]sequenceSet
	lastOffset   map[int32]int64
	lastSequence map[orderingKey]int
}

type orderingKey struct {
	tag       string
	partition int32
}

func consume(opts *options, monitor *runMonitor, library library) {
	if opts.group == "" {
		log.Fatal("this driver consumes only in a group")
	}
	ctx, stop := context.WithCancel(context.Background())
	t := &deliveryTracker{
		ctx, monitor, map[string]int{}, map[string]sequenceSet{}, map[int32]int64{}, map[orderingKey]int{},
	}
	closed, markClosed := context.WithCancel(context.Background())
	monitor.emitStarted()
	go func() {
		library.consumer(ctx, opts, t)
		markClosed()
	}()
	monitor.waitUntilDone(func() bool { return t.counts["records"]-t.counts["duplicates"] >= opts.records }, opts.duration)
	stop()
	monitor.waitUntil(func() bool { return closed.Err() != nil }, closeTimeout)

	monitor.Lock()
	report := fields{"sequences": t.delivered}
	for _, name := range []string{"records", "bytes", "duplicates", "gaps", "reordered", "assigned", "revoked", "lost"} {
		report[name] = t.counts[name]
	}
	monitor.emitReport(report)
}

func (t *deliveryTracker) recordDelivery(partition int32, offset int64, value []byte) {
	tag, sequence := parseLabel(value)
	t.monitor.Lock()
	defer t.monitor.Unlock()
	t.monitor.recordProgress(partition, len(value))
	t.counts["records"]++
	t.counts["bytes"] += len(value)
	if previous, ok := t.lastOffset[partition]; ok && offset > previous+1 {
		t.counts["gaps"]++
	}
	t.lastOffset[partition] = offset
	if t.delivered[tag][sequence] {
		t.counts["duplicates"]++
		return
	}
	if t.delivered[tag] == nil {
		t.delivered[tag] = sequenceSet{}
	}
	t.delivered[tag][sequence] = true
	if sequence < t.lastSequence[orderingKey{tag, partition}] {
		t.counts["reordered"]++
	}
	t.lastSequence[orderingKey{tag, partition}] = sequence
}

// recordRebalance takes "assigned", "revoked" or "lost".
func (t *deliveryTracker) recordRebalance(event string) {
	t.incrementCounter(t.counts, event)
}

func (t *deliveryTracker) recordError(err error) {
	if err != nil {
		t.incrementCounter(t.monitor.errors, err.Error())
	}
}

func (t *deliveryTracker) incrementCounter(counts map[string]int, name string) {
	t.monitor.Lock()
	defer t.monitor.Unlock()
	if t.ctx.Err() == nil {
		counts[name]++
	}
}
