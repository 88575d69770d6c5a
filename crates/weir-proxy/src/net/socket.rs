//! TCP socket options, and queries of a socket's kernel state.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::pin::pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::Interest;
use tokio::net::TcpStream;
use uapi::c::{IPPROTO_TCP, SO_MEMINFO, SO_RCVLOWAT, SOL_SOCKET, TCP_INFO, c_int};

/// Detects dead peers, and is shorter than the idle timeouts of load balancers.
const KEEPALIVE_IDLE_TIME: Duration = Duration::from_secs(60);
/// `TCP_NOTSENT_LOWAT`: the bytes queued in the kernel for a peer that is not reading. It does not limit bytes in
/// flight.
const MAX_UNSENT_BYTES: u32 = 1 << 20;
/// The size of a new connection's buffers. A broker's own are 200 KiB by default.
pub(crate) const INITIAL_BUFFER_BYTES: usize = 256 << 10;

const MAX_GROWTH_STEPS: usize = 8;

/// Since Linux 5.14.
const SO_BUF_LOCK: c_int = 72;
const LOCK_SEND_BUFFER: u32 = 1;
const LOCK_RECEIVE_BUFFER: u32 = 2;

/// Sizes in bytes, including the kernel's bookkeeping overhead.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct BufferUsage {
    pub received: usize,
    pub receive_capacity: usize,
    pub unacknowledged: usize,
}

// These calls fail only on a dead socket, which the next read or write reports.

pub(crate) fn configure_socket(stream: &TcpStream) {
    let _ = stream.set_nodelay(true);
    let _ = SockRef::from(stream).set_tcp_notsent_lowat(MAX_UNSENT_BYTES);
    let _ = SockRef::from(stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE_IDLE_TIME));
    // Linux would otherwise grow the buffer up to 32 MiB, which fills when the proxy stops reading.
    grow_receive_buffer(stream, INITIAL_BUFFER_BYTES);
}

/// Waits until the socket is writable, and returns the number of bytes that a write is certain to accept.
pub(crate) fn poll_send_capacity(cx: &mut Context, stream: &TcpStream) -> Poll<usize> {
    let measure_capacity = || {
        let Some([_, _, _, capacity, _, queued]) = get_option(stream, SOL_SOCKET, SO_MEMINFO) else {
            return Ok(MAX_UNSENT_BYTES / 2);
        };
        // Linux reports a socket writable while a third of its buffer and half of `MAX_UNSENT_BYTES` are free. Polling
        // an unwritable socket arms the notification for when it becomes writable.
        let is_surely_writable = 2 * u64::from(queued) < capacity.min(MAX_UNSENT_BYTES).into();
        if !is_surely_writable && poll(&mut [PollFd::new(stream, PollFlags::OUT)], Some(&Timespec::default())) == Ok(0)
        {
            return Err(ErrorKind::WouldBlock.into());
        }
        Ok(capacity.saturating_sub(queued).min(MAX_UNSENT_BYTES - queued.min(MAX_UNSENT_BYTES / 2)))
    };
    loop {
        match ready!(stream.poll_write_ready(cx)).and_then(|()| stream.try_io(Interest::WRITABLE, measure_capacity)) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            // The kernel's values include its bookkeeping overhead.
            available => return Poll::Ready(available.unwrap_or(0) as usize / 16 * 15),
        }
    }
}

/// While a socket is corked, it sends only full packets.
pub(crate) fn set_corked(stream: &TcpStream, is_corked: bool) {
    let _ = SockRef::from(stream).set_tcp_cork(is_corked);
}

/// Whether a FIN or RST has arrived, even if unread bytes precede it.
pub(crate) fn has_peer_closed(stream: &TcpStream) -> bool {
    let ready = pin!(stream.ready(Interest::READABLE)).poll(&mut Context::from_waker(Waker::noop()));
    matches!(ready, Poll::Ready(Ok(ready)) if ready.is_read_closed())
}

/// Returns the number of unread bytes in the socket, and the size of its receive buffer.
pub(crate) fn measure_receive_queue(stream: &TcpStream) -> (u64, u64) {
    let queued_bytes = rustix::io::ioctl_fionread(stream).unwrap_or(0);
    (queued_bytes, SockRef::from(stream).recv_buffer_size().map_or(u64::MAX, |size| size as u64))
}

pub(crate) fn measure_buffer_usage(stream: &TcpStream) -> BufferUsage {
    let [received, receive_capacity, .., unacknowledged] =
        get_option::<6>(stream, SOL_SOCKET, SO_MEMINFO).unwrap_or_default().map(|bytes| bytes as usize);
    BufferUsage { received, receive_capacity, unacknowledged }
}

pub(crate) fn measure_min_round_trip(stream: &TcpStream) -> Duration {
    // `struct tcp_info` up to `tcpi_min_rtt`.
    get_option::<38>(stream, IPPROTO_TCP, TCP_INFO)
        .map_or(Duration::ZERO, |[.., micros]| Duration::from_micros(micros.into()))
}

/// Grows the receive buffer to about `capacity`, and disables its autotuning.
///
/// Linux grows the buffer to fit `SO_RCVLOWAT` plus an overhead that depends on the traffic, so the first step measures
/// that overhead. `SO_RCVBUF` would be capped at `net.core.rmem_max`, usually 208 KiB.
pub(crate) fn grow_receive_buffer(stream: &TcpStream, capacity: usize) {
    let fit_payload = |payload_bytes: usize| {
        set_option(stream, SO_RCVLOWAT, payload_bytes as u32);
        SockRef::from(stream).recv_buffer_size().unwrap_or(capacity)
    };
    set_buffer_lock(stream, LOCK_RECEIVE_BUFFER, false);
    let mut payload_bytes = capacity / 2;
    // A buffer that was already larger than half of `capacity` hides the overhead, and takes more steps.
    for _ in 0..MAX_GROWTH_STEPS {
        let reached_bytes = fit_payload(payload_bytes);
        if reached_bytes >= capacity {
            break;
        }
        payload_bytes = capacity.min(payload_bytes * capacity / reached_bytes.max(1) + 1);
    }
    fit_payload(1);
    set_buffer_lock(stream, LOCK_RECEIVE_BUFFER, true);
    // Only a read sends the window update to the peer.
    let _ = SockRef::from(stream).peek(&mut [std::mem::MaybeUninit::uninit()]);
}

/// Queued bytes stay. The receive window must be closed, or the kernel would drop bytes that it has allowed.
pub(crate) fn shrink_receive_buffer(stream: &TcpStream, capacity: usize) {
    if set_buffer_lock(stream, LOCK_RECEIVE_BUFFER, true) {
        let _ = SockRef::from(stream).set_recv_buffer_size(INITIAL_BUFFER_BYTES / 2);
        grow_receive_buffer(stream, capacity);
    }
}

/// Fixes the send buffer at [`INITIAL_BUFFER_BYTES`], or lets the kernel grow it again.
pub(crate) fn set_send_buffer_limited(stream: &TcpStream, is_limited: bool) {
    if set_buffer_lock(stream, LOCK_SEND_BUFFER, is_limited) && is_limited {
        let _ = SockRef::from(stream).set_send_buffer_size(INITIAL_BUFFER_BYTES / 2);
    }
}

/// Returns false if the kernel has no such option, in which case setting a buffer's size could not be undone.
fn set_buffer_lock(stream: &TcpStream, flag: u32, is_locked: bool) -> bool {
    get_option(stream, SOL_SOCKET, SO_BUF_LOCK)
        .is_some_and(|[flags]| set_option(stream, SO_BUF_LOCK, if is_locked { flags | flag } else { flags & !flag }))
}

/// Returns `None` if the kernel lacks the option, or returns fewer than `N` fields, as emulated kernels do.
fn get_option<const N: usize>(stream: &TcpStream, level: c_int, name: c_int) -> Option<[u32; N]> {
    let mut fields = [0; N];
    (uapi::getsockopt(stream.as_raw_fd(), level, name, &mut fields) == Ok(size_of_val(&fields))).then_some(fields)
}

/// Sets a socket-level option, and returns whether the kernel accepted it.
fn set_option(stream: &TcpStream, name: c_int, value: u32) -> bool {
    uapi::setsockopt(stream.as_raw_fd(), SOL_SOCKET, name, &value).is_ok()
}

/// Converts an IPv4-mapped address, which an IPv6 socket reports as `::ffff:192.0.2.7`, to IPv4.
pub(crate) fn canonicalize_address(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn option_shorter_than_requested_is_unavailable() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        assert!(set_option(&stream, SO_RCVLOWAT, 7));
        assert_eq!(get_option(&stream, SOL_SOCKET, SO_RCVLOWAT), Some([7]));
        assert_eq!(get_option::<2>(&stream, SOL_SOCKET, SO_RCVLOWAT), None);
    }
}
