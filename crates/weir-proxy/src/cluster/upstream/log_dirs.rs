//! Reads the brokers' log directories for the disk guard.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::task::JoinSet;
use weir_wire::WireError;
use weir_wire::access::AccessError;
use weir_wire::log_dirs::{self, LogDir};

use super::UpstreamError;
use super::connect::{Result, run_with_timeout, send_request};
use super::login::{InternalConnection, open_internal_connection};
use crate::cluster::ClusterContext;
use crate::cluster::state::SaslRequirement;
use crate::settings::HostPort;

/// Bounds the file descriptors that the reader uses, and the responses that it buffers.
const MAX_CONNECTIONS: usize = 16;

/// The id and the directories of each broker that responded.
pub type LogDirSamples = Vec<(i32, Vec<LogDir>)>;

pub struct LogDirReader {
    context: Arc<ClusterContext>,
    connections: HashMap<HostPort, InternalConnection>,
    /// Whether a broker has described its directories, and none has refused since.
    is_permitted: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum LogDirError {
    #[error("weir has no login")]
    NoLogin,
    /// The broker does not support the request, or does not authorize it.
    #[error(transparent)]
    Refused(AccessError),
    #[error("no broker reported the size of a volume")]
    NoVolumes,
    #[error(transparent)]
    Unreachable(UpstreamError),
}

impl LogDirReader {
    pub(crate) fn new(context: Arc<ClusterContext>) -> Self {
        Self { context, connections: HashMap::new(), is_permitted: false }
    }

    /// Whether the cluster is known to require a login that the proxy does not have.
    fn is_login_missing(&self) -> bool {
        let requirement = self.context.state.sasl_requirement();
        !self.context.settings.has_proxy_login()
            && matches!(requirement, SaslRequirement::Suspected | SaslRequirement::Required)
    }

    /// Queries one broker at a time until one permits the request, because a broker logs each request that it does not
    /// authorize.
    pub async fn read_log_dirs(&mut self, includes_sizes: bool) -> std::result::Result<LogDirSamples, LogDirError> {
        if self.is_login_missing() {
            return Err(LogDirError::NoLogin);
        }
        let (mut brokers, mut queries) = (self.context.registry.list_brokers().into_iter(), JoinSet::new());
        let (mut samples, mut errors, mut refusal) = (Vec::new(), Vec::new(), None);
        loop {
            let max_queries = if self.is_permitted { MAX_CONNECTIONS } else { usize::from(refusal.is_none()) };
            for (broker_id, address) in brokers.by_ref().take(max_queries.saturating_sub(queries.len())) {
                let (context, connection) = (Arc::clone(&self.context), self.connections.remove(&address));
                queries.spawn(async move {
                    (broker_id, query_broker(&context, &address, connection, includes_sizes).await, address)
                });
            }
            let Some(joined) = queries.join_next().await else { break };
            let Ok((broker_id, result, address)) = joined else { continue };
            match result {
                Ok((connection, log_dirs)) => {
                    if self.connections.len() < MAX_CONNECTIONS {
                        self.connections.insert(address, connection);
                    }
                    samples.push((broker_id, log_dirs));
                    self.is_permitted = true;
                }
                Err(UpstreamError::Access(error)) if !matches!(error, AccessError::Wire(_)) => refusal = Some(error),
                Err(error) => errors.push(error),
            }
        }
        self.is_permitted &= refusal.is_none();
        match refusal {
            _ if samples.iter().any(|(_, log_dirs)| !log_dirs.is_empty()) => Ok(samples),
            Some(error) => Err(LogDirError::Refused(error)),
            None if !samples.is_empty() => Err(LogDirError::NoVolumes),
            None => Err(LogDirError::Unreachable(UpstreamError::AllAttemptsFailed(errors))),
        }
    }

    /// Connections otherwise stay open for the next call to [`Self::read_log_dirs`].
    pub fn close_connections(&mut self) {
        self.connections.clear();
    }
}

/// If the response with partition sizes is too large, requests only the volumes' sizes.
async fn query_broker(
    context: &ClusterContext,
    address: &HostPort,
    connection: Option<InternalConnection>,
    includes_sizes: bool,
) -> Result<(InternalConnection, Vec<LogDir>)> {
    let send_query = async |connection: Option<InternalConnection>, includes_sizes| {
        let mut connection = match connection {
            Some(connection) => connection,
            None => open_internal_connection(context, address).await?,
        };
        let request = log_dirs::encode_request(&connection.versions, includes_sizes)?;
        let (meta, frame) = run_with_timeout(send_request(&mut connection.stream, request)).await?;
        Ok((connection, log_dirs::parse_response(meta, &frame)?))
    };
    match send_query(connection, includes_sizes).await {
        Err(UpstreamError::Wire(error @ WireError::TooLarge { .. })) if includes_sizes => {
            let cause = error.to_string();
            tracing::warn!(%address, cause, "cannot read partition sizes; the disk guard cannot protect this broker");
            send_query(None, false).await
        }
        result => result,
    }
}
