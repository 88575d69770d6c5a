//! The upstream Kafka cluster: its brokers, the connections to them, and the state that all connections share.

pub(crate) mod access;
pub(crate) mod observer;
pub(crate) mod producer_ids;
pub(crate) mod quota_calls;
pub(crate) mod routing;
pub(crate) mod state;
pub(crate) mod upstream;
pub(crate) mod write_debts;

use std::sync::Arc;
use std::time::Duration;

use weir_auth::AwsIdentityProvider;
use weir_meter::Meter;
use weir_overload::OverloadControl;
use weir_quota::Quotas;

use crate::net::loop_detection::OutboundConnections;
use crate::net::tls::{TlsConfigs, TlsError};
use crate::runtime::limits::ProcessLimits;
use crate::settings::Settings;

const TLS_RELOAD_INTERVAL: Duration = Duration::from_secs(1);

/// The configuration and state that all connections to the cluster share.
pub(crate) struct ClusterContext {
    pub settings: Settings,
    pub quotas: Arc<Quotas>,
    pub quota_api: quota_calls::QuotaApiSender,
    pub meter: Arc<Meter>,
    pub overload: Arc<OverloadControl>,
    pub limits: ProcessLimits,
    pub registry: routing::BrokerRegistry,
    pub state: state::ClusterState,
    pub access: access::SharedAccessPolicy,
    pub tls: TlsConfigs,
    /// From `[upstream.iam]` if [`Settings::signs_for_clients`] is set, and otherwise from `[upstream.login]`.
    pub aws_identity: Option<AwsIdentityProvider>,
    pub outbound_connections: OutboundConnections,
    pub connect_limiter: upstream::ConnectRateLimiter,
    pub arn_cache: upstream::ArnCache,
    pub write_debts: write_debts::WriteDebts,
    pub producer_ids: producer_ids::ProducerIds,
}

impl ClusterContext {
    pub fn new(
        settings: Settings,
        quotas: Arc<Quotas>,
        meter: Arc<Meter>,
        quota_api: quota_calls::QuotaApiSender,
        max_connections: usize,
    ) -> Result<Self, TlsError> {
        Ok(Self {
            registry: routing::BrokerRegistry::new(settings.routing.clone(), settings.allows_fallback_ports()),
            overload: Arc::new(OverloadControl::new(settings.overload_mode)),
            state: Default::default(),
            access: access::SharedAccessPolicy::new(settings.mapping_rules.clone().unwrap_or_default()),
            tls: TlsConfigs::from_settings(&settings)?,
            aws_identity: settings.aws.clone().map(AwsIdentityProvider::new),
            outbound_connections: Default::default(),
            connect_limiter: Default::default(),
            arn_cache: Default::default(),
            write_debts: Default::default(),
            producer_ids: Default::default(),
            settings,
            quotas,
            meter,
            quota_api,
            limits: ProcessLimits::new(max_connections),
        })
    }

    /// Never returns.
    pub async fn run_credential_refresh(self: Arc<Self>) {
        match &self.aws_identity {
            Some(provider) => provider.run_refresh_loop().await,
            None => std::future::pending().await,
        }
    }

    /// Never returns.
    pub async fn run_tls_reloader(self: Arc<Self>) {
        self.tls.record_expiry(&self.meter);
        while self.tls.is_enabled() {
            tokio::time::sleep(TLS_RELOAD_INTERVAL).await;
            self.run_blocking(|context| context.tls.reload_files(&context.meter)).await;
        }
        std::future::pending().await
    }

    /// Saves the broker list after each change. Never returns.
    pub async fn run_broker_list_writer(self: Arc<Self>) {
        loop {
            self.registry.wait_for_change().await;
            self.run_blocking(|context| routing::persistence::save_broker_list(&context.settings, &context.registry))
                .await;
        }
    }

    /// Runs file I/O on the blocking pool, and propagates its panic.
    async fn run_blocking(self: &Arc<Self>, operation: fn(&Self)) {
        let context = Arc::clone(self);
        let result = tokio::task::spawn_blocking(move || operation(&context)).await;
        if let Err(Ok(panic)) = result.map_err(tokio::task::JoinError::try_into_panic) {
            std::panic::resume_unwind(panic);
        }
    }
}
