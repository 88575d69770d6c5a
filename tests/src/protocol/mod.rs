//! A raw Kafka protocol client, and builders of its requests.

pub mod quota_api;
pub mod raw;
pub(crate) mod topic;
