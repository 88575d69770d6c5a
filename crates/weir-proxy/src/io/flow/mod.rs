//! Moves the bytes of one direction from a source to a sink, as each [`Step`] of the connection directs.
//!
//! Bytes are read into the thread's scratch buffer and written directly from it. A flow owns memory only while it has
//! unprocessed or unsent bytes, so an idle connection owns none.

mod pipe;
mod pooled_buffer;
mod send_window;

use std::pin::Pin;
use std::task::{Context, Poll};

use pipe::poll_splice;
use pooled_buffer::PooledBuffer;
use send_window::SendWindow;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::close::CloseReason;
use crate::connection::Step;
use crate::net::socket;
use crate::net::stream::Stream;

/// The maximum size of one `splice`. Memory beyond the maximum read size is touched only when a sink takes a partial
/// splice.
pub(crate) const SCRATCH_BYTES: usize = 1 << 20;
/// This much is read without checking the sink's capacity, so it is the most that a stalled flow buffers.
const MIN_READ_BYTES: usize = 16 << 10;

#[derive(Debug, Default)]
pub(crate) struct Flow {
    /// Bytes that were read, but are held or are too few to process.
    read_buffer: PooledBuffer,
    /// Bytes that were processed, but that the sink has not accepted yet.
    write_buffer: PooledBuffer,
    send_window: SendWindow,
    /// Whether the last read was a splice, in which case another large frame is likely to follow.
    is_splicing: bool,
    /// Whether the sink sends only full packets, so that a frame's head and body share them.
    is_corked: bool,
    is_held: bool,
    has_source_ended: bool,
    sink_state: SinkState,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
enum SinkState {
    #[default]
    Open,
    /// The sink has accepted bytes that it has not sent yet, as TLS may.
    Flushing,
    Failed,
    ShutDown,
}

/// Unless documented otherwise, a method that moves bytes returns whether it made progress.
impl Flow {
    /// Flushes the write buffer, and measures how many more bytes the sink can accept.
    pub fn flush_and_update_window(&mut self, cx: &mut Context, sink: &mut Stream) -> bool {
        let has_flushed = self.flush_write_buffer(cx, sink);
        let has_reopened = self.send_window.update_capacity(cx, self.sink_state.is_open().then(|| sink.socket()));
        has_flushed || has_reopened
    }

    fn flush_write_buffer(&mut self, cx: &mut Context, sink: &mut (impl AsyncWrite + Unpin)) -> bool {
        let was_blocked = self.is_blocked();
        let written = self.sink_state.write_bytes(cx, sink, &self.write_buffer);
        self.write_buffer.remove_front(written);
        written > 0 || was_blocked != self.is_blocked()
    }

    /// Passes the read buffer to `step` again, even if it is empty, because a timeout alone can produce a step.
    pub fn process_buffered(
        &mut self,
        cx: &mut Context,
        sink: &mut (impl AsyncWrite + Unpin),
        step: impl FnMut(&mut [u8]) -> Result<Step, CloseReason>,
    ) -> Result<bool, CloseReason> {
        let mut read_buffer = std::mem::take(&mut self.read_buffer);
        let (consumed, has_stepped) = self.process_input(cx, sink, &mut read_buffer, step)?;
        read_buffer.remove_front(consumed);
        self.read_buffer = read_buffer;
        Ok(has_stepped)
    }

    /// Like [`Self::read_and_process`], but may splice the next `opaque_bytes`, which `step` must forward without
    /// inspecting them.
    pub fn transfer_bytes(
        &mut self,
        cx: &mut Context,
        (source, sink): (&mut Stream, &mut Stream),
        scratch: &mut [u8],
        opaque_bytes: usize,
        mut step: impl FnMut(&mut [u8]) -> Result<Step, CloseReason>,
    ) -> Result<Option<usize>, CloseReason> {
        if !self.can_read() {
            return Ok(None);
        }
        let is_near_frame_head = self.is_splicing && !self.send_window.should_splice(opaque_bytes);
        if is_near_frame_head && !self.is_corked && source.socket().poll_read_ready(cx).is_ready() {
            self.is_corked = true;
            socket::set_corked(sink.socket(), true);
        }
        if let (Stream::Plain(source), Stream::Plain(sink)) = (&*source, &*sink)
            && self.send_window.should_splice(opaque_bytes)
            && self.read_buffer.is_empty()
            && self.sink_state.is_open()
        {
            let limit = self.send_window.compute_splice_limit(opaque_bytes).min(scratch.len());
            let Poll::Ready((spliced_bytes, unsent_bytes)) = poll_splice(cx, source, sink, &mut scratch[..limit])
            else {
                return Ok(None);
            };
            self.send_window.record_splice(spliced_bytes);
            if spliced_bytes > 0 {
                self.is_splicing = true;
                self.write_buffer.append_bytes(&scratch[..unsent_bytes]);
                // `step` only counts opaque bytes, so the contents of `scratch` do not matter.
                let counted = step(&mut scratch[..spliced_bytes])?;
                assert_eq!(counted, Step::Forward(spliced_bytes), "step must forward all opaque bytes");
                return Ok(Some(spliced_bytes));
            }
        }
        let limit = self.send_window.compute_copy_limit(opaque_bytes).min(scratch.len());
        let count = self.read_and_process(cx, source, sink, &mut scratch[..limit], step)?;
        if let Some(count) = count {
            self.is_splicing = false;
            self.send_window.record_copy(count, limit);
        }
        Ok(count)
    }

    /// Sends any partial packet. Call it before the task yields.
    pub fn uncork_sink(&mut self, sink: &Stream) {
        if std::mem::take(&mut self.is_corked) {
            socket::set_corked(sink.socket(), false);
        }
    }

    /// Reads once, unless earlier bytes are held or unsent. Returns the byte count if there was a read.
    pub fn read_and_process(
        &mut self,
        cx: &mut Context,
        source: &mut (impl AsyncRead + Unpin),
        sink: &mut (impl AsyncWrite + Unpin),
        scratch: &mut [u8],
        step: impl FnMut(&mut [u8]) -> Result<Step, CloseReason>,
    ) -> Result<Option<usize>, CloseReason> {
        if !self.can_read() {
            return Ok(None);
        }
        // Copy a short buffered prefix in front of the new bytes, which is cheaper than appending those to the buffer.
        let prefix_length = if self.read_buffer.len() <= scratch.len() / 8 { self.read_buffer.len() } else { 0 };
        let Poll::Ready(input) = self.poll_source(cx, source, &mut scratch[prefix_length..]) else { return Ok(None) };
        let count = input.len();
        if prefix_length == self.read_buffer.len() {
            scratch[..prefix_length].copy_from_slice(&self.read_buffer);
            self.read_buffer.remove_front(prefix_length);
            let input = &mut scratch[..prefix_length + count];
            let (consumed, _) = self.process_input(cx, sink, input, step)?;
            self.read_buffer.append_bytes(&input[consumed..]);
        } else {
            self.read_buffer.append_bytes(input);
            self.process_buffered(cx, sink, step)?;
        }
        Ok(Some(prefix_length + count))
    }

    fn can_read(&self) -> bool {
        !self.is_waiting() && !self.has_source_ended
    }

    /// Buffers input without processing it, until the source would block or `limit` bytes are buffered.
    pub fn read_ahead(
        &mut self,
        cx: &mut Context,
        source: &mut (impl AsyncRead + Unpin),
        scratch: &mut [u8],
        limit: usize,
    ) {
        while self.read_buffer.len() < limit
            && !self.has_source_ended
            && let Poll::Ready(input) = self.poll_source(cx, source, scratch)
        {
            self.read_buffer.append_bytes(input);
        }
    }

    fn poll_source<'s>(
        &mut self,
        cx: &mut Context,
        source: &mut (impl AsyncRead + Unpin),
        scratch: &'s mut [u8],
    ) -> Poll<&'s mut [u8]> {
        let mut buffer = ReadBuf::new(scratch);
        // Any error ends the stream, so that the bytes before it are still delivered. `Stream` retains a TLS error.
        let _ = std::task::ready!(Pin::new(source).poll_read(cx, &mut buffer));
        let count = buffer.filled().len();
        self.has_source_ended = count == 0;
        Poll::Ready(&mut scratch[..count])
    }

    /// Calls `step` until it needs more input or holds, and sends the output in one write. Returns the number of bytes
    /// consumed, and whether any step ran.
    fn process_input(
        &mut self,
        cx: &mut Context,
        sink: &mut (impl AsyncWrite + Unpin),
        input: &mut [u8],
        mut step: impl FnMut(&mut [u8]) -> Result<Step, CloseReason>,
    ) -> Result<(usize, bool), CloseReason> {
        let mut forward_range = 0..0;
        let mut has_stepped = false;
        let last_step = loop {
            match step(&mut input[forward_range.end..]) {
                Ok(Step::Forward(count)) => forward_range.end += count,
                Ok(Step::Replace { consumed, bytes }) => {
                    self.write_buffer.append_bytes(&input[forward_range.clone()]);
                    self.write_buffer.append_bytes(&bytes);
                    forward_range = forward_range.end + consumed..forward_range.end + consumed;
                }
                last_step => break last_step,
            }
            has_stepped = true;
        };
        if self.write_buffer.is_empty() {
            forward_range.start += self.sink_state.write_bytes(cx, sink, &input[forward_range.clone()]);
            self.write_buffer.append_bytes(&input[forward_range.clone()]);
        } else {
            self.write_buffer.append_bytes(&input[forward_range.clone()]);
            self.flush_write_buffer(cx, sink);
        }
        self.is_held = last_step? == Step::Hold;
        Ok((forward_range.end, has_stepped))
    }

    /// Half-closes the sink.
    pub fn shut_down_sink(&mut self, cx: &mut Context, sink: &mut (impl AsyncWrite + Unpin)) {
        if self.sink_state == SinkState::Open && Pin::new(sink).poll_shutdown(cx).is_ready() {
            self.sink_state = SinkState::ShutDown;
        }
    }

    pub fn end_source(&mut self) {
        self.has_source_ended = true;
    }

    pub fn buffered_bytes(&self) -> usize {
        self.read_buffer.len()
    }

    pub fn is_held(&self) -> bool {
        self.is_held
    }

    pub fn is_blocked(&self) -> bool {
        !self.write_buffer.is_empty() || self.sink_state == SinkState::Flushing || self.send_window.is_full()
    }

    pub fn is_waiting(&self) -> bool {
        self.is_held || self.is_blocked()
    }

    /// Whether the source has ended and everything that can be sent has been sent.
    pub fn is_finished(&self) -> bool {
        self.has_source_ended && !self.is_waiting()
    }

    pub fn has_sink_failed(&self) -> bool {
        self.sink_state == SinkState::Failed
    }

    pub fn is_sink_open(&self) -> bool {
        self.sink_state.is_open()
    }
}

impl SinkState {
    fn is_open(self) -> bool {
        matches!(self, Self::Open | Self::Flushing)
    }

    /// Returns the number of bytes consumed. A failed or shut-down sink discards all of them.
    fn write_bytes(&mut self, cx: &mut Context, sink: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> usize {
        let mut written = 0;
        while self.is_open() && written < bytes.len() {
            match Pin::new(&mut *sink).poll_write(cx, &bytes[written..]) {
                Poll::Pending => return written,
                Poll::Ready(Ok(0) | Err(_)) => *self = Self::Failed,
                Poll::Ready(Ok(count)) => (*self, written) = (Self::Flushing, written + count),
            }
        }
        if *self == Self::Flushing
            && let Poll::Ready(flushed) = Pin::new(sink).poll_flush(cx)
        {
            *self = if flushed.is_ok() { Self::Open } else { Self::Failed };
        }
        bytes.len()
    }
}
