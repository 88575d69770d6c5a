package main

import "time"

type completionFunc func(value []byte, partition int32, err error)

// produce sends numbered records and reports which were acknowledged or failed.
func produce(opts *options, monitor *runMonitor, library library) {
	sent, limit := 0, opts.records
	acked, failed := sequenceSet{}, sequenceSet{}
	send := library.producer(opts, func(value []byte, partition int32, err error) {
		_, sequence := parseLabel(value)
		monitor.Lock()
		defer monitor.Unlock()
		if err == nil {
			acked[sequence] = true
			monitor.recordProgress(partition, len(value))
		} else {
			failed[sequence] = true
			monitor.errors[err.Error()]++
		}
	})
	reserveSequence := func() bool {
		monitor.Lock()
		defer monitor.Unlock()
		if sent == limit {
			return false
		}
		sent++
		return true
	}

	monitor.emitStarted()
	// Sending blocks while the client's buffer is full, so another goroutine must enforce the deadline.
	go func() {
		start := time.Now()
		for sequence := 0; reserveSequence(); sequence++ {
			if opts.rate > 0 {
				time.Sleep(time.Until(start.Add(time.Duration(sequence) * time.Second / time.Duration(opts.rate))))
			}
			send(newRecordValue(opts.tag, sequence, opts.size))
		}
	}()
	isComplete := func() bool { return len(acked)+len(failed) >= limit }
	monitor.waitUntilDone(isComplete, opts.duration)
	monitor.Lock()
	limit = sent
	monitor.Unlock()
	monitor.waitUntil(isComplete, opts.drain)

	monitor.Lock()
	monitor.emitReport(fields{"sent": sent, "acked": acked, "failed": failed, "aborted": sequenceSet{}})
}
