//! A producer with a low fixed rate, which records the latency of each write.

use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{RawClient, Topic, raw};

/// Sends 100 writes of 1 kB per second on an open-loop schedule. Latency counts from the scheduled send time.
///
/// A broker processes one request at a time from a connection. On a single connection, a latency above 10 ms would
/// build a backlog that grows with the length of the run, so the writes rotate over several connections.
pub struct QuietClient {
    state: Arc<SharedState>,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct SharedState {
    samples: Mutex<Vec<Sample>>,
    stop_time: OnceLock<Instant>,
}

struct Sample {
    scheduled_time: Instant,
    latency: Duration,
    is_throttled: bool,
}

/// Latencies in ascending order.
#[derive(Clone, Debug, Default)]
pub struct Latencies(Vec<Duration>);

impl QuietClient {
    /// Writes to partition 0 of `topic` over connections from `connect`.
    pub fn start(connect: impl Fn() -> RawClient, topic: &Topic, acks: i16) -> Self {
        let request = raw::build_produce_request(topic, 0, raw::build_batch("quiet", 0..1, 1000)).with_acks(acks);
        let clients: Vec<_> = (0..CONNECTION_COUNT).map(|_| connect()).collect();
        let (state, start) = (Arc::<SharedState>::default(), Instant::now());
        let threads = clients.into_iter().zip(0..).map(|(mut client, index)| {
            let (state, request) = (Arc::clone(&state), request.clone());
            thread::spawn(move || {
                let mut scheduled_time = start + WRITE_INTERVAL * index;
                loop {
                    thread::sleep(scheduled_time.saturating_duration_since(Instant::now()));
                    if state.stop_time.get().is_some_and(|stop_time| scheduled_time >= *stop_time) {
                        return;
                    }
                    let response = client.call_api(&request, 12).body;
                    let (latency, is_throttled) = (scheduled_time.elapsed(), response.throttle_time_ms > 0);
                    assert_eq!(response.responses[0].partition_responses[0].error_code, 0, "{response:?}");
                    state.samples.lock().push(Sample { scheduled_time, latency, is_throttled });
                    scheduled_time += WRITE_INTERVAL * CONNECTION_COUNT;
                }
            })
        });
        Self { threads: threads.collect(), state }
    }

    /// Waits for the responses to all writes scheduled so far, and sends no more.
    pub fn stop_requests(&mut self) {
        self.state.stop_time.get_or_init(Instant::now);
        self.threads.drain(..).for_each(|thread| thread.join().expect("a write of the quiet client failed"));
    }

    /// Returns the latencies of the completed writes that were scheduled in `period`.
    pub fn get_latencies(&self, period: Range<Instant>) -> Latencies {
        let samples = self.state.samples.lock();
        samples.iter().filter(|sample| period.contains(&sample.scheduled_time)).map(|sample| sample.latency).collect()
    }

    /// Returns the number of responses whose `throttle_time_ms` was positive.
    pub fn throttled_count(&self) -> usize {
        self.state.samples.lock().iter().filter(|sample| sample.is_throttled).count()
    }
}

impl Drop for QuietClient {
    fn drop(&mut self) {
        self.state.stop_time.get_or_init(Instant::now);
    }
}

impl Latencies {
    pub fn median_ms(&self) -> f64 {
        self.get_quantile_ms(0.5)
    }

    pub fn p99_ms(&self) -> f64 {
        self.get_quantile_ms(0.99)
    }

    /// Uses the nearest-rank method. Returns NaN without samples.
    fn get_quantile_ms(&self, quantile: f64) -> f64 {
        let rank = (quantile * self.0.len() as f64).ceil() as usize;
        self.0.get(rank.saturating_sub(1)).map_or(f64::NAN, |latency| latency.as_secs_f64() * 1e3)
    }
}

impl FromIterator<Duration> for Latencies {
    fn from_iter<I: IntoIterator<Item = Duration>>(latencies: I) -> Self {
        let mut latencies = Vec::from_iter(latencies);
        latencies.sort_unstable();
        Self(latencies)
    }
}

const WRITE_INTERVAL: Duration = Duration::from_millis(10);
/// A connection is idle at its next scheduled write unless the latency exceeds 320 ms.
const CONNECTION_COUNT: u32 = 32;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_use_nearest_rank() {
        let latencies: Latencies = (1..=200).rev().map(Duration::from_secs).collect();
        assert_eq!([latencies.median_ms(), latencies.p99_ms()], [100e3, 198e3]);
    }
}
