//! Moves bytes between two sockets inside the kernel, with `splice`.
//!
//! Each thread has one pipe, which is empty between calls. A pipe for each stalled connection would pin kernel memory
//! that no limit accounts for.

use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read};
use std::task::{Context, Poll, ready};

use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, splice};
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::SCRATCH_BYTES;

thread_local! {
    static PIPE: io::Result<(PipeReader, PipeWriter)> = io::pipe().inspect(|(_, writer)| {
        let _ = fcntl_setpipe_size(writer, SCRATCH_BYTES);
    });
}

/// Splices up to `scratch.len()` bytes from `source` to `sink`. Returns the number of bytes read, and the number of
/// those that `sink` did not accept, which are copied to the start of `scratch`.
///
/// Returns `(0, 0)` at the end of the stream and on any error. A normal read then distinguishes the two.
pub(super) fn poll_splice(
    cx: &mut Context,
    source: &TcpStream,
    sink: &TcpStream,
    scratch: &mut [u8],
) -> Poll<(usize, usize)> {
    PIPE.with(|pipe| {
        let Ok((reader, writer)) = pipe else { return Poll::Ready((0, 0)) };
        let spliced_bytes = loop {
            let fill_pipe = || Ok(splice(source, None, writer, None, scratch.len(), SpliceFlags::NONBLOCK)?);
            match ready!(source.poll_read_ready(cx)).and_then(|()| source.try_io(Interest::READABLE, fill_pipe)) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                spliced_bytes => break spliced_bytes.unwrap_or(0),
            }
        };
        let unsent_bytes =
            spliced_bytes - splice(reader, None, sink, None, spliced_bytes, SpliceFlags::NONBLOCK).unwrap_or(0);
        (&*reader).read_exact(&mut scratch[..unsent_bytes]).expect("the unsent bytes are in the pipe");
        Poll::Ready((spliced_bytes, unsent_bytes))
    })
}
