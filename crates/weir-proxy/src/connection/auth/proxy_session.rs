//! Renews the proxy's own IAM login on a client's connection, between two of the client's requests. A broker accepts a
//! handshake after the session's expiry, so an idle connection is renewed only when it is next used.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use weir_auth::{AwsIdentity, IamMechanism};
use weir_wire::header::RequestMeta;

use super::session::MIN_RENEWAL_INTERVAL;
use crate::close::CloseReason;
use crate::cluster::ClusterContext;
use crate::cluster::routing::Route;
use crate::cluster::upstream::SaslClient;
use crate::connection::decision::Decision;
use crate::connection::internal::{AuthRequestKind, InternalKind};

pub(super) struct ProxySession {
    identity: Arc<AwsIdentity>,
    /// `None` once the proxy's principal has changed, because a broker would reject the renewal.
    next_renewal_at: Option<Instant>,
}

impl ProxySession {
    pub fn new(identity: Arc<AwsIdentity>, now: Instant) -> Self {
        Self { identity, next_renewal_at: Some(now) }
    }

    pub fn is_renewable(&self) -> bool {
        self.next_renewal_at.is_some()
    }

    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        self.next_renewal_at.filter(|renewal_at| now < *renewal_at)
    }

    pub fn begin_renewal(&mut self, cluster: &ClusterContext, now: Instant) -> Decision {
        if self.next_deadline(now).is_some() {
            return Decision::Hold;
        }
        if let Some(current) = cluster.aws_identity.as_ref().and_then(|provider| provider.get_identity()) {
            if current.arn.as_ref().zip(self.identity.arn.as_ref()).is_some_and(|(new, old)| new != old) {
                self.next_renewal_at = None;
                return Decision::Drain(CloseReason::PrincipalChanged);
            }
            self.identity = current;
        }
        Decision::send_internal(
            InternalKind::Auth(AuthRequestKind::RenewalHandshake),
            SASL_CLIENT.encode_handshake_request(),
        )
    }

    pub fn handle_handshake_response(
        &mut self,
        meta: RequestMeta,
        frame: &[u8],
        route: &Route,
        now: Instant,
    ) -> Decision {
        self.next_renewal_at = Some(now + MIN_RENEWAL_INTERVAL);
        if let Err(error) = SASL_CLIENT.check_handshake_response(meta, frame) {
            return Decision::Abort(error.into());
        }
        match self.identity.sign_token(MECHANISM, &route.address.host, SystemTime::now()) {
            Ok(token) => Decision::send_internal(
                InternalKind::Auth(AuthRequestKind::RenewalToken),
                SASL_CLIENT.encode_authenticate_request(&token),
            ),
            Err(error) => Decision::Abort(CloseReason::ProxyLoginFailed(error.to_string())),
        }
    }
}

/// Parses the response that completes a renewal.
pub(super) fn parse_session_lifetime(meta: RequestMeta, frame: &[u8]) -> Result<Option<Duration>, CloseReason> {
    Ok(SASL_CLIENT.parse_authenticate_response(meta, frame)?.session_lifetime)
}

const MECHANISM: IamMechanism = IamMechanism::AwsMskIam;
const SASL_CLIENT: SaslClient = SaslClient::new(MECHANISM.name());
