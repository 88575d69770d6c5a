//! A client of the mock broker for benchmarks that use a thread for each connection.

use std::io::{self, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use anyhow::Result;
use weir_tests::DEFAULT_TIMEOUT;

use crate::broker::MockBroker;
use crate::workload::{FrameTemplate, RequestKind, Workload};

pub struct BlockingClient {
    stream: BufReader<TcpStream>,
    last_correlation_id: i32,
}

/// Returns a mock broker, and a small Produce request that it answers.
pub fn start_produce_broker() -> Result<(MockBroker, FrameTemplate)> {
    let workload = Workload::new(RequestKind::Produce, 256);
    Ok((MockBroker::start(workload, None)?, workload.build_request()?))
}

impl BlockingClient {
    pub fn connect(address: SocketAddr) -> Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(DEFAULT_TIMEOUT))?;
        Ok(Self { stream: BufReader::new(stream), last_correlation_id: 0 })
    }

    /// Sends `request` `count` times, and then reads the responses.
    pub fn call_pipelined(&mut self, FrameTemplate { prefix, suffix }: &FrameTemplate, count: usize) -> Result<()> {
        let size = ((prefix.len() + 4 + suffix.len()) as u32).to_be_bytes();
        for _ in 0..count {
            self.last_correlation_id += 1;
            let frame = [&size[..], prefix, &self.last_correlation_id.to_be_bytes(), suffix].concat();
            self.stream.get_mut().write_all(&frame)?;
        }
        for _ in 0..count {
            let mut size = [0; 4];
            self.stream.read_exact(&mut size)?;
            io::copy(&mut self.stream.by_ref().take(u32::from_be_bytes(size).into()), &mut io::sink())?;
        }
        Ok(())
    }
}
