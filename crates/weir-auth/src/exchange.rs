//! Observes one SASL exchange between a client and a broker.

use crate::{ClaimedIdentity, IamMechanism};

pub struct SaslExchange {
    mechanism: Mechanism,
    /// From the last token that the broker responded to without an error code. OAUTHBEARER lets a client retry after an
    /// invalid token.
    claim: ClaimedIdentity,
    pending_claim: Option<ClaimedIdentity>,
    token_count: usize,
    /// Kept only for IAM logins, whose token may be replayed to resolve the principal.
    iam_token: Option<Vec<u8>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mechanism {
    Plain,
    Scram,
    OAuthBearer,
    AwsMskIam,
    Other,
}

impl SaslExchange {
    pub fn new(mechanism: &[u8]) -> Self {
        let mechanism = match mechanism {
            b"PLAIN" => Mechanism::Plain,
            b"SCRAM-SHA-256" | b"SCRAM-SHA-512" => Mechanism::Scram,
            b"OAUTHBEARER" => Mechanism::OAuthBearer,
            b"AWS_MSK_IAM" => Mechanism::AwsMskIam,
            _ => Mechanism::Other,
        };
        Self { mechanism, claim: ClaimedIdentity::Opaque, pending_claim: None, token_count: 0, iam_token: None }
    }

    /// `subject_claim` is the JWT claim that the broker uses as the principal.
    pub fn handle_client_token(&mut self, token: &[u8], subject_claim: &str) {
        self.pending_claim = match self.mechanism {
            Mechanism::Plain => Some(ClaimedIdentity::from_plain(token)),
            Mechanism::Scram => (self.token_count == 0).then(|| ClaimedIdentity::from_scram(token)),
            Mechanism::OAuthBearer => Some(ClaimedIdentity::from_oauth(token, subject_claim)),
            Mechanism::AwsMskIam => Some(ClaimedIdentity::from_msk_iam(token)),
            Mechanism::Other => None,
        };
        self.iam_token = matches!(self.pending_claim, Some(ClaimedIdentity::AccessKey(_))).then(|| token.to_vec());
        self.token_count += 1;
    }

    /// Handles a response that has no error code. Returns whether the exchange appears complete. That is only a hint:
    /// the login is confirmed when the broker serves a later request.
    pub fn handle_broker_token(&mut self, token: &[u8]) -> bool {
        if let Some(claim) = self.pending_claim.take() {
            self.claim = claim;
        }
        match self.mechanism {
            Mechanism::Plain | Mechanism::AwsMskIam => true,
            Mechanism::Scram => token.starts_with(b"v="),
            // An invalid token gets an error description as a challenge, with no error code.
            Mechanism::OAuthBearer => token.is_empty(),
            Mechanism::Other => false,
        }
    }

    pub fn has_started_exchange(&self) -> bool {
        self.token_count > 0
    }

    /// False for other mechanisms: with raw tokens, the last Kerberos token gets no response, for example.
    pub fn has_response_to_every_token(&self) -> bool {
        self.mechanism != Mechanism::Other
    }

    pub fn claim(&self) -> &ClaimedIdentity {
        &self.claim
    }

    /// Returns the token of a [`ClaimedIdentity::AccessKey`], unless the broker rejected a later token.
    pub fn get_iam_token(&self) -> Option<(IamMechanism, &[u8])> {
        let is_oauth = self.mechanism == Mechanism::OAuthBearer;
        let token = self.iam_token.as_deref().filter(|_| self.pending_claim.is_none())?;
        Some((if is_oauth { IamMechanism::OAuthBearer } else { IamMechanism::AwsMskIam }, token))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exchange_keeps_claim_of_last_accepted_token() {
        let token = |payload: &str| format!("n,,\x01auth=Bearer e30.{payload}.\x01\x01").into_bytes();
        let (forged, genuine) = (token("eyJzdWIiOiJ2aWN0aW0ifQ"), token("eyJzdWIiOiJhbGljZSJ9"));
        let mut exchange = SaslExchange::new(b"OAUTHBEARER");
        exchange.handle_client_token(&forged, "sub");
        assert!(!exchange.handle_broker_token(br#"{"status":"invalid_token"}"#));
        exchange.handle_client_token(&genuine, "sub");
        assert!(exchange.handle_broker_token(b""));
        exchange.handle_client_token(&forged, "sub");
        assert!(*exchange.claim() == ClaimedIdentity::User("alice".into()));
    }
}
