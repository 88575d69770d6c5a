//! Kafka clusters: starting brokers, administering topics and reading logs.

pub(crate) mod aot;
pub(crate) mod broker;
pub(crate) mod cluster;
pub(crate) mod log;
pub(crate) mod version;
