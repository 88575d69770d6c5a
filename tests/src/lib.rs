//! The end-to-end test harness: real Kafka brokers, real clients and the `weir` binary, on loopback or in an
//! isolated network namespace.
//!
//! Every helper panics on failure, so a missing broker fails a test and never skips it. See `tests/README.md`.

mod clients;
mod kafka;
pub mod matrix;
mod measure;
mod msk;
mod network;
mod protocol;
mod proxy;
mod services;
mod system;
mod tls;

pub use clients::job::{ClientJob, ConsumeJob, ProduceJob};
pub use clients::library::Client;
pub use clients::report::{ConsumerReport, ProducerReport, ProgressEvent, SequenceSet};
pub use clients::running::RunningClient;
pub use clients::security::ScramMechanism;
pub use kafka::cluster::Cluster;
pub use kafka::log::{LogRecord, TopicLog};
pub use kafka::version::KafkaVersion;
pub use measure::greedy;
pub use measure::load::LoadGenerator;
pub use measure::multiplexed_load::{LoadConnection, MultiplexedLoad, Pacing};
pub use measure::pinned_cluster::{LogStorage, PinnedCluster};
pub use measure::quiet_client::{Latencies, QuietClient};
pub use measure::timeline::{RateProfile, Timeline};
pub use msk::example as msk_example;
pub use msk::{AclOperation, IamLogin, Listener, Msk, MskBuilder, ServerlessMsk};
pub use network::NetworkNamespace;
pub use protocol::raw::RawClient;
pub use protocol::topic::Topic;
pub use protocol::{quota_api, raw};
pub use proxy::binary::{BuildProfile, build_weir, get_weir_binary};
pub use proxy::metrics::Metrics;
pub use proxy::release::get_released_binary;
pub use proxy::weir::{Weir, WeirBuilder};
pub use services::balancer::LoadBalancer;
pub use services::browser::Browser;
pub use services::connect::Connect;
pub use services::elasticache::ElastiCache;
pub use services::kubernetes::{Container, Kubernetes, Namespace};
pub use services::prometheus::Prometheus;
pub use services::sts::{Credentials, Role, Sts};
pub use services::valkey::Valkey;
pub use services::valkey_group::ValkeyGroup;
pub use system::machine::{AffinityGuard, count_cores, pin_thread, raise_fd_limit};
pub use system::names::generate_unique_name;
pub use system::ports::PortBlock;
pub use system::process::{Process, create_temp_dir};
pub use system::wait::{DEFAULT_TIMEOUT, now_ms, wait_for, wait_until, wait_until_equal};
pub use tls::{Certificate, CertificateAuthority, chains};

/// Prerequisite checks, and commands for the tools that the tests install.
pub mod toolchain {
    pub use crate::clients::library::install_all;
    pub use crate::system::toolchain::*;
}

fn create_http_agent() -> ureq::Agent {
    ureq::Agent::config_builder()
        .proxy(None)
        .http_status_as_error(false)
        .timeout_global(Some(DEFAULT_TIMEOUT))
        .build()
        .into()
}
