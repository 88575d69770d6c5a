//! Resolves a client's ARN by re-authentication. The proxy logs in with its own credentials and then replays the
//! client's token on the same connection. The broker rejects the change of principal, and its error names both.

use std::sync::Arc;

use hashlink::LruCache;
use parking_lot::Mutex;
use weir_auth::IamMechanism;

use super::UpstreamError;
use super::connect::run_broker_operation;
use super::login::{begin_authentication, connect_with_iam};
use super::sasl::{RejectionKind, SaslClient, SaslError};
use crate::cluster::ClusterContext;
use crate::settings::HostPort;

/// The least recently used key is evicted, and costs one more broker connection if it is seen again.
const MAX_CACHED_KEYS: usize = 16_384;

/// ARNs by access key id. A key is looked up only after a broker has accepted a signature made with it.
pub(crate) struct ArnCache(Mutex<LruCache<String, String>>);

impl Default for ArnCache {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_CACHED_KEYS)))
    }
}

pub(crate) struct TokenReplay {
    pub context: Arc<ClusterContext>,
    /// The broker that the client connected to, because a token may be signed for one host.
    pub address: HostPort,
    pub mechanism: IamMechanism,
    pub token: Vec<u8>,
    pub access_key: String,
}

impl TokenReplay {
    /// Returns `None` if the cluster does not reveal principals this way. An error is retriable.
    pub async fn resolve_arn(self) -> Result<Option<String>, UpstreamError> {
        let Self { context, address, mechanism, token, access_key } = self;
        if let Some(arn) = context.arn_cache.0.lock().get(&access_key) {
            return Ok(Some(arn.clone()));
        }
        let Some(provider) = &context.aws_identity else { return Ok(None) };
        let (mut stream, _, login) = connect_with_iam(&context, provider, &address, None, mechanism).await?;
        if login.lifetime.is_none() {
            return Ok(None);
        }
        let replay = begin_authentication(&mut stream, SaslClient::new(mechanism.name()), &token);
        let arn = match run_broker_operation(&address, replay).await {
            // Only a completed login has a lifetime, so the client's principal equals the proxy's.
            Ok(response) => response.session_lifetime.and(login.identity.arn.clone()),
            Err(error) => match error.as_sasl_error() {
                Some(SaslError::Rejected(RejectionKind::PrincipalChanged(arn), _)) => Some(arn.clone()),
                Some(SaslError::Rejected(RejectionKind::Other, _) | SaslError::TokenRejected) => None,
                Some(SaslError::Rejected(..)) => return Err(UpstreamError::PrincipalMissing),
                _ => return Err(error),
            },
        };
        let mut cache = context.arn_cache.0.lock();
        match &arn {
            Some(arn) => _ = cache.insert(access_key, arn.clone()),
            // Once replay has succeeded on this cluster, there is no fallback to a weaker method.
            None if !cache.is_empty() => return Err(UpstreamError::PrincipalMissing),
            None => {}
        }
        Ok(arn)
    }
}
