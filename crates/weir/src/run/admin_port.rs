//! Binds the admin port, and keeps its certificate and its tokens current.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use tokio::net::TcpListener;
use weir_admin::access::Credentials;
use weir_admin::{TlsSource, token};
use weir_meter::Meter;
use weir_proxy::AdminTls;
use weir_store::TokenStore;

use super::SPAWN_ERROR;
use super::supervisor::Supervisor;
use crate::config::{AdminEndpoint, Config};

/// Bounds the delay of a revocation. Each sync is one `GET` unless a token has changed.
const TOKEN_SYNC_INTERVAL: Duration = Duration::from_millis(500);
const TLS_RELOAD_INTERVAL: Duration = Duration::from_secs(1);

pub fn load_credentials(supervisor: &Supervisor, config: &Config) -> Result<Credentials> {
    let state_dir = &config.proxy.state_dir;
    let admin_token =
        token::read_or_create_token(state_dir).context("cannot read or create admin-token in state_dir")?;
    let named_tokens = Arc::new(TokenStore::open_in_directory(state_dir, config.fleet.as_ref())?);
    if config.fleet.is_some() {
        let tokens = Arc::clone(&named_tokens);
        let spawned = supervisor.spawn_thread("weir-tokens", move |stop| {
            while !stop.is_set() {
                if let Err(cause) = tokens.sync_with_fleet(Timestamp::now()) {
                    tracing::debug!(cause = cause.to_string(), "cannot read the fleet's tokens");
                }
                stop.wait_timeout(TOKEN_SYNC_INTERVAL);
            }
        });
        spawned.context(SPAWN_ERROR)?;
    }
    Ok(Credentials { admin_token, metrics_token: token::read_metrics_token(), named_tokens })
}

pub async fn bind_listener(
    supervisor: &Supervisor,
    config: &Config,
    meter: &Arc<Meter>,
) -> Result<(TcpListener, Option<TlsSource>)> {
    let (address, state_dir, meter) = (config.admin_address, config.proxy.state_dir.clone(), Arc::clone(meter));
    let tls = config.admin_key_pair.as_ref().map(AdminTls::from_key_pair).transpose()?.map(Arc::new);
    let listener =
        TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address} (admin.listen)"))?;
    AdminEndpoint::save_address(&state_dir, address).context("cannot write admin-address in state_dir")?;
    AdminEndpoint::save_certificate(&state_dir, tls.as_ref().map(|tls| tls.get_certificate()))
        .context("cannot write admin-certificate in state_dir")?;
    let Some(tls) = tls else { return Ok((listener, None)) };
    tls.record_expiry(&meter);
    let reloaded_tls = Arc::clone(&tls);
    let spawned = supervisor.spawn_thread("weir-admin-tls", move |stop| {
        while !stop.wait_timeout(TLS_RELOAD_INTERVAL) {
            reloaded_tls.reload_files(&meter);
            if let Err(cause) = AdminEndpoint::save_certificate(&state_dir, Some(reloaded_tls.get_certificate())) {
                tracing::warn!(cause = cause.to_string(), "cannot write admin-certificate in state_dir");
            }
        }
    });
    spawned.context(SPAWN_ERROR)?;
    Ok((listener, Some(Box::new(move || tls.get_config()))))
}
