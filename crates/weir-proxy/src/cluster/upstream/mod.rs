//! Connections from the proxy to brokers: one for each client, and others for the proxy's internal requests.

mod accept_probe;
mod access;
mod connect;
mod connector;
mod discovery;
mod error;
mod health_probe;
mod log_dirs;
mod login;
mod probe;
mod rate_limiter;
mod replay;
mod resolver;
mod sasl;
mod single_flight;

pub(crate) use accept_probe::{AcceptOutcome, confirm_accept, probe_accept};
pub use access::AccessReport;
pub(crate) use connector::{BrokerConnection, BrokerConnector};
pub use error::{FailureCause, UpstreamError};
pub(crate) use health_probe::run_health_probes;
pub use log_dirs::{LogDirError, LogDirReader, LogDirSamples};
pub(crate) use login::ProxyLogin;
pub use probe::{ClusterInfo, ClusterProbe, ConnectReport, ConnectStage, LoginOutcome, ProbeError};
pub(crate) use rate_limiter::ConnectRateLimiter;
pub(crate) use replay::{ArnCache, TokenReplay};
pub(crate) use sasl::SaslClient;
