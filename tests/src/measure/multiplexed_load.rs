//! A load generator that drives hundreds of connections from one thread, and ignores `throttle_time_ms`.

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use kafka_protocol::messages::{FetchRequest, FetchResponse, ProduceRequest, ProduceResponse, ResponseHeader};
use kafka_protocol::protocol::Decodable;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use crate::RawClient;

/// Runs until it is dropped. Dropping it panics if a connection failed or a response had an error code.
pub struct MultiplexedLoad {
    counters: Arc<Counters>,
    stop_sender: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<io::Result<()>>>,
}

/// A connection, and the encoded request that it repeats.
pub struct LoadConnection {
    stream: TcpStream,
    frame: Vec<u8>,
    kind: RequestKind,
}

#[derive(Clone, Copy)]
pub enum Pacing {
    /// Keeps two Produce requests or one Fetch request in flight on each connection. With acks=0, only TCP flow
    /// control limits it.
    Unlimited,
    /// Each connection sends one request per interval, with one in flight. Missed intervals are skipped, so a
    /// latency above the interval lowers the throughput.
    Interval(Duration),
}

#[derive(Clone, Copy, PartialEq)]
enum RequestKind {
    Produce,
    UnacknowledgedProduce,
    Fetch,
}

#[derive(Default)]
struct Counters {
    responses: AtomicU64,
    throttled_responses: AtomicU64,
}

impl MultiplexedLoad {
    pub fn start(connections: Vec<LoadConnection>, pacing: Pacing) -> Self {
        let (counters, (stop_sender, stop_receiver)) = (Arc::<Counters>::default(), oneshot::channel());
        let thread_counters = Arc::clone(&counters);
        let run_connections = async move {
            let (mut tasks, connection_count) = (JoinSet::new(), connections.len() as f64);
            for (index, connection) in connections.into_iter().enumerate() {
                tasks.spawn(connection.send_requests(
                    pacing,
                    index as f64 / connection_count,
                    Arc::clone(&thread_counters),
                ));
            }
            tokio::select! {
                _ = stop_receiver => Ok(()),
                Some(result) = tasks.join_next() => result?,
            }
        };
        let thread = thread::spawn(|| {
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(run_connections)
        });
        Self { counters, stop_sender: Some(stop_sender), thread: Some(thread) }
    }

    pub fn response_count(&self) -> u64 {
        self.counters.responses.load(Relaxed)
    }

    /// Returns the number of responses whose `throttle_time_ms` was positive.
    pub fn throttled_count(&self) -> u64 {
        self.counters.throttled_responses.load(Relaxed)
    }
}

impl Drop for MultiplexedLoad {
    fn drop(&mut self) {
        self.stop_sender = None;
        let result = self.thread.take().map(JoinHandle::join);
        assert!(thread::panicking() || matches!(result, Some(Ok(Ok(())))), "the load generator failed: {result:?}");
    }
}

impl LoadConnection {
    /// `client` must be a plaintext connection with no request in flight.
    pub fn for_produce(mut client: RawClient, request: &ProduceRequest) -> Self {
        let kind = if request.acks == 0 { RequestKind::UnacknowledgedProduce } else { RequestKind::Produce };
        Self::new(client.encode_frame(request, VERSION), client, kind)
    }

    pub fn for_fetch(mut client: RawClient, request: &FetchRequest) -> Self {
        Self::new(client.encode_frame(request, VERSION), client, RequestKind::Fetch)
    }

    fn new(frame: Vec<u8>, mut client: RawClient, kind: RequestKind) -> Self {
        Self { stream: client.stream().try_clone().expect("failed to duplicate the socket"), frame, kind }
    }

    /// `phase` is the fraction of the pacing interval by which the first request is delayed.
    async fn send_requests(self, pacing: Pacing, phase: f64, counters: Arc<Counters>) -> io::Result<()> {
        let Self { stream, mut frame, kind } = self;
        stream.set_nonblocking(true)?;
        let (mut stream, mut buffer) = (tokio::net::TcpStream::from_std(stream)?, BytesMut::new());
        let (mut timer, max_in_flight) = match pacing {
            Pacing::Unlimited => (None, if kind == RequestKind::Fetch { 1 } else { 2 }),
            Pacing::Interval(period) => {
                let mut timer = interval_at(Instant::now() + period.mul_f64(phase), period);
                timer.set_missed_tick_behavior(MissedTickBehavior::Skip);
                (Some(timer), 1)
            }
        };
        for correlation_id in 1_i32.. {
            if let Some(timer) = &mut timer {
                timer.tick().await;
            }
            frame[8..12].copy_from_slice(&correlation_id.to_be_bytes());
            stream.write_all(&frame).await?;
            if kind != RequestKind::UnacknowledgedProduce && correlation_id >= max_in_flight {
                let response = read_frame(&mut stream, &mut buffer).await?;
                let throttle_time_ms = check_response(kind, response, correlation_id - max_in_flight + 1)?;
                counters.responses.fetch_add(1, Relaxed);
                counters.throttled_responses.fetch_add(u64::from(throttle_time_ms > 0), Relaxed);
            }
        }
        Ok(())
    }
}

/// Returns the next frame without its size prefix.
async fn read_frame(stream: &mut tokio::net::TcpStream, buffer: &mut BytesMut) -> io::Result<Bytes> {
    loop {
        let frame_bytes = 4 + buffer.first_chunk().map_or(0, |size| u32::from_be_bytes(*size) as usize);
        if buffer.len() >= frame_bytes {
            buffer.advance(4);
            return Ok(buffer.split_to(frame_bytes - 4).freeze());
        }
        buffer.reserve(frame_bytes.max(READ_BYTES));
        if stream.read_buf(buffer).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
}

/// Checks the correlation id and the first partition's error code, and returns `throttle_time_ms`.
fn check_response(kind: RequestKind, mut frame: Bytes, expected_id: i32) -> io::Result<i32> {
    let correlation_id = ResponseHeader::decode(&mut frame, 1).map_err(io::Error::other)?.correlation_id;
    let (error_code, throttle_time_ms) = if kind == RequestKind::Fetch {
        let response = FetchResponse::decode(&mut frame, VERSION).map_err(io::Error::other)?;
        let partition = response.responses.iter().flat_map(|topic| &topic.partitions).next();
        (partition.map_or(response.error_code, |partition| partition.error_code), response.throttle_time_ms)
    } else {
        let response = ProduceResponse::decode(&mut frame, VERSION).map_err(io::Error::other)?;
        (response.responses[0].partition_responses[0].error_code, response.throttle_time_ms)
    };
    if (correlation_id, error_code) != (expected_id, 0) {
        let message = format!("response {expected_id} has correlation id {correlation_id} and error code {error_code}");
        return Err(io::Error::other(message));
    }
    Ok(throttle_time_ms)
}

const VERSION: i16 = 12;
/// The minimum free space for a read. Most responses need one system call.
const READ_BYTES: usize = 16 << 10;
