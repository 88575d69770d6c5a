//! Reserves blocks of loopback ports, exclusively across test processes.
//!
//! Binding port 0 is not enough: weir needs a contiguous range, and a restarted server must reuse its port.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::atomic::{AtomicU32, Ordering};

use socket2::{Domain, Socket, Type};

/// [`Self::COUNT`] consecutive ports, reserved until this is dropped.
pub struct PortBlock {
    first: u16,
    /// A listener on the port after the block acts as the lock. It is released when the process exits.
    _lock: TcpListener,
}

impl PortBlock {
    pub const COUNT: u16 = 99;

    pub fn reserve() -> Self {
        // Advancing on every call keeps a leftover client from connecting to the next test's server.
        static NEXT_BLOCK: AtomicU32 = AtomicU32::new(0);
        (0..BLOCK_COUNT)
            .find_map(|_| {
                let block = (std::process::id() + NEXT_BLOCK.fetch_add(1, Ordering::Relaxed)) % BLOCK_COUNT;
                Self::try_reserve(FIRST_PORT + block as u16 * (Self::COUNT + 1))
            })
            .expect("no block of loopback ports is free")
    }

    fn try_reserve(first: u16) -> Option<Self> {
        let _lock = TcpListener::bind(to_loopback_address(first + Self::COUNT)).ok()?;
        (first..first + Self::COUNT).all(is_free).then_some(Self { first, _lock })
    }

    pub fn address(&self, index: u16) -> SocketAddr {
        assert!(index < Self::COUNT, "a block has {} ports", Self::COUNT);
        to_loopback_address(self.first + index)
    }
}

/// Binds without listening, so that a descriptor briefly inherited by a forked child does not block a later bind.
fn is_free(port: u16) -> bool {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).expect("failed to create a socket");
    socket.set_reuse_address(true).is_ok() && socket.bind(&to_loopback_address(port).into()).is_ok()
}

fn to_loopback_address(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

/// The blocks lie above weir's default ports and below Linux's ephemeral ones, which start at 32768.
const FIRST_PORT: u16 = 20_000;
const BLOCK_COUNT: u32 = 127;
