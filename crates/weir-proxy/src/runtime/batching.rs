//! Decides when a busy worker thread sleeps briefly before it polls its sockets.
//!
//! Most of the cost of a small request is the wake-up and four system calls. After a pause, one wake-up serves many
//! connections and one system call carries many requests. But a pause only adds latency for clients that wait for each
//! response. So pauses are enabled in trials, which continue while each pause batches enough work and throughput holds.

use std::time::{Duration, Instant};

/// A request and its response may each be delayed by one pause.
const PAUSE_DURATION: Duration = Duration::from_micros(100);
/// Each read counts as one work unit, plus one for every this many bytes.
const BYTES_PER_WORK_UNIT: usize = 32 << 10;
/// A thread is busy if it does at least one work unit in this interval.
const BUSY_INTERVAL: Duration = Duration::from_micros(100);
const MIN_WORK_UNITS_PER_POLL: u32 = 4;
/// The minimum throughput during a trial, as a fraction of the throughput without pauses.
const MIN_THROUGHPUT_RATIO: f64 = 0.8;
const MIN_SAMPLE_POLLS: u32 = 64;
const MIN_SAMPLE_DURATION: Duration = Duration::from_millis(10);
/// After this time, pauses stop for one sample to measure the baseline throughput again.
const MAX_TRIAL_DURATION: Duration = Duration::from_secs(1);
/// The delay after a failed trial. Each further failure doubles it.
const MIN_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct WakeupBatcher {
    trial: Option<Trial>,
    sample: Sample,
    sample_started_at: Instant,
    last_connection_id: usize,
    backoff_until: Instant,
    next_backoff: Duration,
}

#[derive(Debug)]
struct Trial {
    started_at: Instant,
    /// Bytes per second in the sample before the trial.
    baseline_throughput: f64,
    /// Whether the previous sample was degraded. A single degraded sample may be noise.
    was_degraded: bool,
}

#[derive(Debug, Default)]
struct Sample {
    bytes: u64,
    poll_count: u32,
    work_units: u32,
    connection_switches: u32,
}

impl WakeupBatcher {
    pub fn new(now: Instant) -> Self {
        Self {
            trial: None,
            sample: Sample::default(),
            sample_started_at: now,
            last_connection_id: 0,
            backoff_until: now,
            next_backoff: MIN_BACKOFF,
        }
    }

    /// `connection_id` is any number that is unique among open connections.
    pub fn record_read(&mut self, connection_id: usize, bytes: usize) {
        let is_switch = std::mem::replace(&mut self.last_connection_id, connection_id) != connection_id;
        self.sample.connection_switches = self.sample.connection_switches.saturating_add(is_switch.into());
        self.sample.bytes += bytes as u64;
        self.sample.work_units = self.sample.work_units.saturating_add(1 + (bytes / BYTES_PER_WORK_UNIT) as u32);
    }

    /// Returns how long to sleep. Call it when the thread has handled every event of its last poll.
    pub fn compute_pause(&mut self, now: Instant) -> Duration {
        self.sample.poll_count += 1;
        if self.sample.poll_count >= MIN_SAMPLE_POLLS && now >= self.sample_started_at + MIN_SAMPLE_DURATION {
            self.evaluate_sample(now);
        }
        if self.trial.is_some() { PAUSE_DURATION } else { Duration::ZERO }
    }

    fn evaluate_sample(&mut self, now: Instant) {
        let Sample { bytes, poll_count, work_units, connection_switches } = std::mem::take(&mut self.sample);
        let elapsed = now - std::mem::replace(&mut self.sample_started_at, now);
        let is_busy = elapsed <= work_units * BUSY_INTERVAL && connection_switches >= poll_count / 4;
        let throughput = bytes as f64 / elapsed.as_secs_f64();
        let Some(trial) = &mut self.trial else {
            self.trial = (is_busy && now >= self.backoff_until).then_some(Trial {
                started_at: now,
                baseline_throughput: throughput,
                was_degraded: false,
            });
            return;
        };
        let is_degraded = work_units < poll_count * MIN_WORK_UNITS_PER_POLL
            || throughput < MIN_THROUGHPUT_RATIO * trial.baseline_throughput;
        let was_degraded = std::mem::replace(&mut trial.was_degraded, is_degraded);
        if !is_busy || (is_degraded && was_degraded) {
            self.trial = None;
            self.backoff_until = now + self.next_backoff;
            self.next_backoff = (2 * self.next_backoff).min(MAX_BACKOFF);
        } else if !is_degraded {
            self.next_backoff = (self.next_backoff / 2).max(MIN_BACKOFF);
            self.trial.take_if(|trial| now >= trial.started_at + MAX_TRIAL_DURATION);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHORT_GAP: Duration = Duration::from_micros(20);

    /// Simulates 10 s in which each poll takes `gap` plus any pause, and finds `count_reads(interval)` reads of
    /// `bytes`, on the connections in round-robin order. Returns the fraction of the time with pauses enabled.
    fn measure_paused_fraction(
        connection_count: usize,
        bytes: usize,
        gap: Duration,
        count_reads: fn(Duration) -> u128,
    ) -> f64 {
        let (start, mut connection_ids) = (crate::clock::now(), (0..connection_count).cycle());
        let (mut batcher, mut elapsed, mut paused) = (WakeupBatcher::new(start), Duration::ZERO, Duration::ZERO);
        while elapsed < Duration::from_secs(10) {
            let pause = batcher.compute_pause(start + elapsed);
            elapsed += pause + gap;
            paused += if pause.is_zero() { Duration::ZERO } else { pause + gap };
            connection_ids
                .by_ref()
                .take(count_reads(pause + gap) as usize)
                .for_each(|connection| batcher.record_read(connection, bytes));
        }
        paused.div_duration_f64(elapsed)
    }

    #[test]
    fn batcher_pauses_only_when_batching_preserves_throughput() {
        let steady_reads = |interval: Duration| interval.as_micros() / 20;
        assert_eq!(measure_paused_fraction(1, 256, SHORT_GAP, steady_reads), 0.0, "one client");
        assert_eq!(measure_paused_fraction(1, 1 << 20, SHORT_GAP, steady_reads), 0.0, "one client with large frames");
        assert_eq!(measure_paused_fraction(100, 256, Duration::from_millis(1), |_| 1), 0.0, "many low-rate clients");
        assert!(measure_paused_fraction(16, 256, SHORT_GAP, steady_reads) > 0.95, "many busy clients");
        assert!(measure_paused_fraction(16, 256, SHORT_GAP, |_| 8) < 0.05, "clients that wait for each response");
        assert!(
            measure_paused_fraction(16, 256, 4 * SHORT_GAP, |interval| interval.as_micros() / 80) < 0.05,
            "too few reads per pause"
        );
    }
}
