//! The load generator: a set of connections that each keep a fixed number of requests in flight.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kafka_protocol::messages::ApiVersionsRequest;
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use crate::connection::FramedConnection;
use crate::machine::{self, Core};
use crate::workload::{self, FrameTemplate};

/// The maximum wait for outstanding responses.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(120);
/// Five requests in flight is the Java producer's limit.
pub const PIPELINED: LoadProfile = LoadProfile { max_in_flight: 5, think_time: None };
pub const SEQUENTIAL: LoadProfile = LoadProfile { max_in_flight: 1, think_time: None };

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LoadProfile {
    pub max_in_flight: usize,
    /// The delay after each response. With `None`, the next request is sent immediately.
    pub think_time: Option<Duration>,
}

pub struct LoadGenerator {
    connections: Vec<FramedConnection>,
    runtime: Runtime,
}

/// Builds a runtime with one worker thread, pinned to the load core.
pub fn build_runtime() -> Result<Runtime> {
    machine::run_on_core(Core::Load, || Ok(Builder::new_multi_thread().worker_threads(1).enable_all().build()?))
}

impl LoadGenerator {
    /// Opens `count` connections sequentially. Each sends ApiVersions first, like a real client.
    pub fn connect(address: SocketAddr, count: usize, tls: Option<TlsConnector>) -> Result<Self> {
        let runtime = build_runtime()?;
        let api_versions = workload::encode_request(&ApiVersionsRequest::default(), 0)?;
        let connect_task = runtime.spawn(async move {
            let mut connections = Vec::new();
            for _ in 0..count {
                let mut connection = FramedConnection::connect(address, tls.clone()).await?;
                connection.send_frame(&api_versions, 0).await?;
                timeout(RESPONSE_TIMEOUT, connection.receive_frame::<4>()).await??;
                connections.push(connection);
            }
            anyhow::Ok(connections)
        });
        Ok(Self { connections: runtime.block_on(connect_task)??, runtime })
    }

    /// Sends `request` repeatedly for `duration`, waits for all responses, and returns their latencies. Fails if a
    /// response is out of order or shorter than `min_response_bytes`.
    pub fn run_load(
        &mut self,
        request: &FrameTemplate,
        min_response_bytes: usize,
        load: LoadProfile,
        duration: Duration,
    ) -> Result<Vec<Duration>> {
        let deadline = Instant::now() + duration;
        let mut tasks = JoinSet::new();
        for connection in self.connections.drain(..) {
            tasks.spawn_on(
                run_connection(connection, request.clone(), min_response_bytes, load, deadline),
                self.runtime.handle(),
            );
        }
        let results = self.runtime.block_on(async { timeout(duration + RESPONSE_TIMEOUT, tasks.join_all()).await });
        let mut latencies = Vec::new();
        for result in results.context("timed out waiting for responses")? {
            let (connection, connection_latencies) = result?;
            self.connections.push(connection);
            latencies.extend(connection_latencies);
        }
        Ok(latencies)
    }

    /// Sends `request` `count` times on each connection, and reads no responses.
    pub fn send_without_reading(&mut self, request: &FrameTemplate, count: i32) -> Result<()> {
        self.runtime.block_on(async {
            for connection in &mut self.connections {
                for id in 1..=count {
                    connection.send_frame(request, id).await?;
                }
            }
            Ok(())
        })
    }
}

async fn run_connection(
    mut connection: FramedConnection,
    request: FrameTemplate,
    min_response_bytes: usize,
    load: LoadProfile,
    deadline: Instant,
) -> Result<(FramedConnection, Vec<Duration>)> {
    let (mut in_flight, mut latencies) = (VecDeque::new(), Vec::new());
    let mut next_id = 1;
    loop {
        while in_flight.len() < load.max_in_flight && (next_id == 1 || Instant::now() < deadline) {
            in_flight.push_back((next_id, Instant::now()));
            connection.send_frame(&request, next_id).await?;
            next_id += 1;
        }
        let Some((id, sent_at)) = in_flight.pop_front() else { return Ok((connection, latencies)) };
        let (response_id, length) = connection.receive_frame().await?;
        latencies.push(sent_at.elapsed());
        ensure!(
            i32::from_be_bytes(response_id) == id && length >= min_response_bytes,
            "the response to request {id} has the wrong correlation id or is too short"
        );
        if let Some(think_time) = load.think_time {
            sleep(think_time).await;
        }
    }
}
