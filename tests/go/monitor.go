package main

import (
	"encoding/json"
	"io"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const progressInterval = 20 * time.Millisecond

type fields = map[string]any

// A runMonitor decides when a driver stops, and writes its events to standard output.
type runMonitor struct {
	// Also guards the counters of the producer or consumer.
	sync.Mutex
	version     string
	progress    map[int32]*progress
	errors      map[string]int
	stdinClosed atomic.Bool
}

type progress struct {
	atMs           int64
	records, bytes int
}

func newRunMonitor(version string) *runMonitor {
	m := &runMonitor{version: version, progress: map[int32]*progress{}, errors: map[string]int{}}
	go func() {
		_, err := io.Copy(io.Discard, os.Stdin)
		exitOnError(err)
		m.stdinClosed.Store(true)
	}()
	return m
}

func (m *runMonitor) emitStarted() {
	emitEvent("started", fields{"at_ms": time.Now().UnixMilli()})
}

// waitUntilDone emits progress until isDone, the timeout or the end of standard input.
func (m *runMonitor) waitUntilDone(isDone func() bool, timeout time.Duration) {
	m.waitUntil(func() bool { return isDone() || m.stdinClosed.Load() }, timeout)
}

// waitUntil calls isDone with the lock held.
func (m *runMonitor) waitUntil(isDone func() bool, timeout time.Duration) {
	for start, finished := time.Now(), false; !finished && time.Since(start) < timeout; {
		time.Sleep(progressInterval)
		m.Lock()
		m.flushProgress()
		finished = isDone()
		m.Unlock()
	}
}

// The caller of recordProgress, flushProgress and emitReport must hold the lock.
func (m *runMonitor) recordProgress(partition int32, bytes int) {
	if m.progress[partition] == nil {
		m.progress[partition] = &progress{atMs: time.Now().UnixMilli()}
	}
	m.progress[partition].records++
	m.progress[partition].bytes += bytes
}

func (m *runMonitor) flushProgress() {
	for partition, sum := range m.progress {
		emitEvent("progress", fields{"partition": partition, "at_ms": sum.atMs, "records": sum.records, "bytes": sum.bytes})
	}
	clear(m.progress)
}

func (m *runMonitor) emitReport(report fields) {
	m.flushProgress()
	report["errors"], report["version"] = m.errors, m.version
	emitEvent("report", report)
}

func emitEvent(event string, line fields) {
	line["event"] = event
	exitOnError(json.NewEncoder(os.Stdout).Encode(line))
}

type sequenceSet map[int]bool

// MarshalJSON encodes the set as half-open ranges.
func (s sequenceSet) MarshalJSON() ([]byte, error) {
	ranges := [][2]int{}
	for _, number := range slices.Sorted(maps.Keys(s)) {
		if last := len(ranges) - 1; last >= 0 && ranges[last][1] == number {
			ranges[last][1]++
		} else {
			ranges = append(ranges, [2]int{number, number + 1})
		}
	}
	return json.Marshal(ranges)
}
