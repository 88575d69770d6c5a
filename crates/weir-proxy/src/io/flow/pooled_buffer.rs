//! Holds a flow's bytes between polls. An emptied buffer returns its allocation to a thread-local pool, so an idle
//! connection holds no memory and a busy one does not allocate.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

use super::MIN_READ_BYTES;

const MAX_POOLED_BUFFERS: usize = 64;

thread_local! {
    /// Empty vectors, each with a capacity of `MIN_READ_BYTES`.
    static BUFFER_POOL: RefCell<Vec<Vec<u8>>> = RefCell::new(Vec::with_capacity(MAX_POOLED_BUFFERS));
}

#[derive(Debug, Default)]
pub(super) struct PooledBuffer(Vec<u8>);

impl PooledBuffer {
    pub fn append_bytes(&mut self, bytes: &[u8]) {
        if self.0.capacity() == 0 && (1..=MIN_READ_BYTES).contains(&bytes.len()) {
            self.0 = BUFFER_POOL.with_borrow_mut(Vec::pop).unwrap_or_else(|| Vec::with_capacity(MIN_READ_BYTES));
        }
        self.0.extend_from_slice(bytes);
    }

    pub fn remove_front(&mut self, count: usize) {
        self.0.drain(..count);
        if self.0.is_empty() && self.0.capacity() > 0 {
            let buffer = std::mem::take(&mut self.0);
            BUFFER_POOL.with_borrow_mut(|pool| {
                if buffer.capacity() == MIN_READ_BYTES && pool.len() < MAX_POOLED_BUFFERS {
                    pool.push(buffer);
                }
            });
        }
    }
}

impl Deref for PooledBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for PooledBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}
