//! Drivers for real Kafka client libraries.

pub(crate) mod job;
pub(crate) mod library;
pub(crate) mod report;
pub(crate) mod running;
pub(crate) mod security;
