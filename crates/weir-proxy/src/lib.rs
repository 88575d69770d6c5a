//! The data path. Each top-level module imports only modules that are listed after it:
//!
//! - `listener` accepts clients and opens their broker connections;
//! - `io` moves bytes between the two sockets of a connection;
//! - `connection` is the state machine that decides what happens to each byte, without I/O;
//! - `cluster` has the state that all connections share, broker routing, and the connections to brokers;
//! - `runtime` has the worker threads, connection draining and process-wide limits;
//! - `net` has socket options, TLS and loop detection;
//! - `close`, `settings` and `clock` have the close reasons, the configuration and the time source.

mod clock;
mod close;
mod cluster;
mod connection;
mod io;
mod listener;
mod net;
mod runtime;
mod settings;

pub use cluster::access::AccessPolicy;
pub use cluster::observer::ClusterObserver;
pub use cluster::quota_calls::{QuotaApiRequest, QuotaApiSender, decode_entity};
pub use cluster::upstream::{AccessReport, LogDirError, LogDirReader, LogDirSamples};
pub use cluster::upstream::{
    ClusterInfo, ClusterProbe, ConnectReport, ConnectStage, FailureCause, LoginOutcome, ProbeError, UpstreamError,
};
pub use listener::server::{Proxy, StartError};
pub use net::tls::admin::{AdminTls, build_admin_client_config};
pub use net::tls::{TlsError, check_tls_files, is_certificate_valid_for};
pub use runtime::tasks::TaskError;
pub use settings::{
    BrokerPorts, HostPattern, HostPort, KeyPair, ListenTls, ParseHostPatternError, ParseHostPortError, PortMapping,
    QuotaApiMode, Routing, Settings, UpstreamTls,
};
