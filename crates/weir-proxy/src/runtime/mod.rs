//! Worker threads, wake-up batching, task supervision, connection draining and process-wide limits.

mod batching;
pub(crate) mod broker_slots;
pub(crate) mod buffer_pool;
pub(crate) mod drain;
pub(crate) mod holder_table;
pub(crate) mod limits;
pub(crate) mod slots;
pub(crate) mod socket_memory;
pub(crate) mod tasks;
pub(crate) mod workers;
