//! A load generator: one connection that repeats a request and counts the bytes transferred.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use kafka_protocol::messages::{FetchRequest, ProduceRequest};
use parking_lot::Mutex;

use crate::{RawClient, Topic, raw};

/// Produce requests in flight without a target rate. It is the Java producer's default, and with requests of
/// 10 kB it sustains 2.5 MB/s at a round-trip time of 20 ms.
const MAX_IN_FLIGHT_REQUESTS: usize = 5;
/// How far a rate-limited generator may catch up after a stall.
const MAX_CATCH_UP: Duration = Duration::from_millis(300);
const RECONNECT_BACKOFF: Duration = Duration::from_millis(20);

/// Runs on its own thread until it is dropped, and reconnects after an I/O error.
pub struct LoadGenerator {
    state: Arc<LoadState>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct LoadState {
    bytes: AtomicU64,
    /// In bytes per second. Zero means unlimited.
    target_rate: AtomicU64,
    is_stopped: AtomicBool,
    socket: Mutex<Option<TcpStream>>,
}

impl LoadGenerator {
    /// Produces batches of 10 kB.
    pub fn start_default_producer(
        connect: impl Fn() -> io::Result<RawClient> + Send + 'static,
        topic: &Topic,
        partition: i32,
    ) -> Self {
        let request = raw::build_produce_request(topic, partition, raw::build_batch("load", 0..10, 1000));
        Self::start_producer(connect, request, 12)
    }

    /// Repeats `request`, pipelined unless a target rate is set. A request counts when the broker acknowledges it.
    pub fn start_producer(
        connect: impl Fn() -> io::Result<RawClient> + Send + 'static,
        request: ProduceRequest,
        version: i16,
    ) -> Self {
        let request = raw::EncodedRequest::new(&request, version);
        let mut request_bytes = 0;
        Self::spawn(connect, move |client, max_in_flight| {
            while client.in_flight_count() < max_in_flight {
                request_bytes = client.try_send_encoded(&request)?;
            }
            let topics = client.try_receive::<ProduceRequest>()?.body.responses;
            let mut partitions = topics.iter().flat_map(|topic| &topic.partition_responses);
            Ok(if partitions.all(|partition| partition.error_code == 0) { request_bytes } else { 0 })
        })
    }

    /// Repeats `request` with one in flight, as a consumer does, and counts the response bytes.
    pub fn start_fetcher(
        connect: impl Fn() -> io::Result<RawClient> + Send + 'static,
        request: FetchRequest,
        version: i16,
    ) -> Self {
        let request = raw::EncodedRequest::new(&request, version);
        Self::start(connect, move |client| {
            client.try_send_encoded(&request)?;
            Ok(client.try_receive::<FetchRequest>()?.bytes.len())
        })
    }

    /// Repeats `exchange`, which returns the number of bytes to count.
    pub fn start(
        connect: impl Fn() -> io::Result<RawClient> + Send + 'static,
        mut exchange: impl FnMut(&mut RawClient) -> io::Result<usize> + Send + 'static,
    ) -> Self {
        Self::spawn(connect, move |client, _| exchange(client))
    }

    /// Sets the rate in bytes per second. `None` means unlimited.
    pub fn set_target_rate(&self, target_rate: Option<u64>) {
        self.state.target_rate.store(target_rate.unwrap_or(0), Relaxed);
    }

    /// Returns each generator's rate, in bytes per second, over the next `seconds`.
    pub fn measure_rates<const N: usize>(loads: [&Self; N], seconds: f64) -> [f64; N] {
        let (before, start) = (loads.map(Self::bytes), Instant::now());
        thread::sleep(Duration::from_secs_f64(seconds));
        std::array::from_fn(|index| (loads[index].bytes() - before[index]) as f64 / start.elapsed().as_secs_f64())
    }

    pub fn bytes(&self) -> u64 {
        self.state.bytes.load(Relaxed)
    }

    /// The second argument of `exchange` is the maximum number of requests in flight.
    fn spawn(
        connect: impl Fn() -> io::Result<RawClient> + Send + 'static,
        mut exchange: impl FnMut(&mut RawClient, usize) -> io::Result<usize> + Send + 'static,
    ) -> Self {
        let mut run_session = move |state: &LoadState| -> io::Result<()> {
            let (mut client, mut next_send_time) = (connect()?, Instant::now());
            *state.socket.lock() = Some(client.stream().try_clone()?);
            // The first request is sent alone, because the caller may be about to set a target rate.
            let mut max_in_flight = 1;
            while !state.is_stopped.load(Relaxed) {
                let bytes = exchange(&mut client, max_in_flight)?;
                state.bytes.fetch_add(bytes as u64, Relaxed);
                let (now, target_rate) = (Instant::now(), state.target_rate.load(Relaxed));
                (max_in_flight, next_send_time) = if target_rate == 0 {
                    (MAX_IN_FLIGHT_REQUESTS, now)
                } else {
                    let interval = Duration::from_secs_f64(bytes as f64 / target_rate as f64);
                    (1, next_send_time.max(now - MAX_CATCH_UP) + interval)
                };
                thread::sleep(next_send_time - now);
            }
            Ok(())
        };
        let state = Arc::new(LoadState::default());
        let thread_state = Arc::clone(&state);
        let thread = thread::spawn(move || {
            while run_session(&thread_state).is_err() && !thread_state.is_stopped.load(Relaxed) {
                thread::sleep(RECONNECT_BACKOFF);
            }
        });
        Self { state, thread: Some(thread) }
    }
}

impl Drop for LoadGenerator {
    fn drop(&mut self) {
        self.state.is_stopped.store(true, Relaxed);
        self.state.socket.lock().iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
        self.thread.take().into_iter().for_each(|thread| drop(thread.join()));
    }
}
