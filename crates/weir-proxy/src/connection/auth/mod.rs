//! SASL authentication: relays a client's login, resolves its principal, and renews the proxy's own login.
//!
//! A client's login passes through unchanged, one request at a time. Pipelined requests stay unread until the broker has
//! responded and the principal is known.

mod principal;
mod proxy_session;
mod resolution;
mod session;

use std::sync::Arc;
use std::time::Instant;

use principal::get_certificate_principal;
pub(crate) use principal::predict_principal;
use proxy_session::ProxySession;
use resolution::{DeferredSaslResponse, PrincipalResolution, ResolutionStep};
pub(super) use session::SaslSession;
use weir_auth::SaslExchange;
use weir_quota::{ANONYMOUS, Direction};
use weir_wire::header::{RequestHeader, RequestMeta};
use weir_wire::sasl::{self, AuthenticateResponse};
use weir_wire::{ApiKey, WireError, frame};

use super::context::ConnectionInfo;
use super::decision::{Decision, Request};
use super::internal::AuthRequestKind;
use crate::close::CloseReason;

use crate::cluster::state::SaslRequirement;
use crate::cluster::upstream::{ProxyLogin, UpstreamError};
use crate::settings::LOGIN_TIMEOUT;

pub(super) struct Authenticator {
    info: Arc<ConnectionInfo>,
    state: AuthState,
    status: LoginStatus,
    /// False once a login has supplied the principal.
    is_named_by_certificate: bool,
    is_iam_login: bool,
    /// The generation of the access policy that the principal was last checked against.
    access_generation: u32,
    /// Set once a login is known to be required.
    login_deadline: Option<Instant>,
    session: Option<SaslSession>,
    /// Set if the proxy logs in on behalf of the client.
    proxy_session: Option<Box<ProxySession>>,
}

/// ```text
/// Idle ─▶ AwaitingHandshake ─▶ AwaitingClient ◀─▶ AwaitingToken or AwaitingRawToken ─▶ Resolving ─▶ Idle
/// Idle ─▶ Renewing ─▶ Idle
/// ```
///
/// A re-authentication skips `Resolving`, because a broker does not let it change the principal. The client's requests
/// are read only in `Idle` and `AwaitingClient`.
#[derive(Default)]
enum AuthState {
    #[default]
    Idle,
    AwaitingHandshake(Box<ClientLogin>),
    AwaitingClient(Box<ClientLogin>),
    /// `login` is `None` if the client sent SaslAuthenticate without a handshake, which the broker will reject.
    AwaitingToken {
        login: Option<Box<ClientLogin>>,
        sent_at: Instant,
    },
    AwaitingRawToken(Box<ClientLogin>),
    Resolving(Box<PrincipalResolution>),
    /// The proxy is re-authenticating its own login.
    Renewing {
        sent_at: Instant,
    },
}

struct ClientLogin {
    exchange: SaslExchange,
    /// After SaslHandshake version 0, tokens have a size prefix and no Kafka header.
    has_raw_tokens: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum LoginStatus {
    Unauthenticated,
    /// The client has produced or fetched without a login, so it is not asked for one later.
    Anonymous,
    Authenticated,
}

/// How the client itself has authenticated to the broker.
#[derive(Clone, Copy)]
pub(super) enum LoginKind {
    /// The broker sees the same principal as for the proxy's other clients.
    None,
    Sasl,
    Iam,
}

impl Authenticator {
    /// The decisions set the initial principal.
    pub fn new(info: Arc<ConnectionInfo>, proxy_login: Option<ProxyLogin>, now: Instant) -> (Self, Vec<Decision>) {
        let is_login_required = info.cluster.state.sasl_requirement() == SaslRequirement::Required;
        let mut auth = Self {
            state: AuthState::Idle,
            status: LoginStatus::Unauthenticated,
            is_named_by_certificate: proxy_login.is_none() || info.peer.subject.is_some(),
            is_iam_login: false,
            access_generation: 0,
            login_deadline: is_login_required.then(|| now + LOGIN_TIMEOUT),
            session: None,
            proxy_session: None,
            info,
        };
        let (mut principal, mut first_request) = (auth.get_certificate_principal(), None);
        if let Some(ProxyLogin { identity, sent_at, lifetime }) = proxy_login {
            auth.session = lifetime.map(|lifetime| SaslSession::new(sent_at, lifetime));
            principal = principal.or_else(|| identity.arn.clone());
            match principal {
                Some(_) => auth.status = LoginStatus::Authenticated,
                None => {
                    first_request = Some(auth.begin_resolution(PrincipalResolution::for_proxy_login(&identity, now)))
                }
            }
            auth.proxy_session = Some(Box::new(ProxySession::new(identity, now)));
        }
        let principal = principal.unwrap_or_else(|| ANONYMOUS.into());
        (auth, [Decision::SetPrincipal(principal)].into_iter().chain(first_request).collect())
    }

    /// Checks the client's next bytes before they are parsed as a request. Returns `None` if they may be.
    pub fn check_input(&mut self, input: &[u8]) -> Result<Option<Decision>, WireError> {
        match &self.state {
            AuthState::AwaitingClient(login) | AuthState::AwaitingRawToken(login) if login.has_raw_tokens => {
                match self.check_raw_input(input) {
                    Err(WireError::Incomplete) => Ok(Some(Decision::NeedMore)),
                    decision => decision,
                }
            }
            AuthState::Idle | AuthState::AwaitingClient(_) => Ok(None),
            _ => Ok(Some(Decision::Hold)),
        }
    }

    #[cold]
    fn check_raw_input(&mut self, input: &[u8]) -> Result<Option<Decision>, WireError> {
        let is_request = self.get_login().is_some_and(|login| login.exchange.has_started_exchange())
            && sasl::is_kafka_request(input)?;
        let is_awaiting_client = matches!(self.state, AuthState::AwaitingClient(_));
        let token = (is_awaiting_client && !is_request).then(|| sasl::parse_raw_token(input)).transpose()?;
        let decision;
        (self.state, decision) = match (std::mem::take(&mut self.state), token) {
            (AuthState::AwaitingClient(mut login), Some(token)) => {
                login.exchange.handle_client_token(token, &self.info.cluster.settings.token_claim);
                let length = frame::SIZE_PREFIX_LEN + token.len();
                (
                    AuthState::AwaitingRawToken(login),
                    Some(Decision::Forward { length, in_flight: None, latency_sample: None }),
                )
            }
            // The client has moved on to requests, so its last token gets no response.
            (AuthState::AwaitingRawToken(login), _) if is_request && !login.exchange.has_response_to_every_token() => {
                (AuthState::AwaitingClient(login), None)
            }
            (state, _) => (state, (!is_awaiting_client).then_some(Decision::Hold)),
        };
        Ok(decision)
    }

    /// Checks a request for `api` against the login. Returns `None` if it may be routed.
    pub fn check_request(&mut self, api: Option<ApiKey>, now: Instant) -> Option<Decision> {
        use ApiKey::*;
        if matches!(api, Some(SaslHandshake | SaslAuthenticate)) {
            return None;
        }
        // Any other request shows that the client considers its login complete.
        if let AuthState::AwaitingClient(login) = std::mem::take(&mut self.state)
            && self.status != LoginStatus::Authenticated
        {
            let resolution = PrincipalResolution::for_client_login(&login.exchange, DeferredSaslResponse::None, now);
            return Some(self.begin_resolution(resolution));
        }
        let reason = match api {
            _ if self.client_session().is_some_and(|session| now >= session.expires_at) => CloseReason::SessionExpired,
            Some(ApiVersions) => return self.renew_proxy_session(now),
            _ if self.info.route.is_discovery_only => CloseReason::DiscoveryComplete,
            // The broker would close the connection, but only after the bytes had been charged to the client.id.
            Some(Produce | Fetch | ShareFetch) if self.is_login_pending() => CloseReason::LoginRequired,
            _ => return self.renew_proxy_session(now),
        };
        Some(Decision::Abort(reason))
    }

    /// Checks the current `principal` against the access policy, once for each version of it.
    #[inline]
    pub fn check_access(&mut self, principal: &str) -> Option<Decision> {
        let (access, address) = (&self.info.cluster.access, self.info.peer.address);
        let generation = access.generation();
        if generation == self.access_generation || !self.has_final_principal() {
            return None;
        }
        if let Some(mapped) = self.get_certificate_principal().filter(|mapped| mapped != principal) {
            return Some(Decision::SetPrincipal(mapped));
        }
        self.access_generation = generation;
        let acl = access.get_current().find_deny_acl(principal, address)?.clone();
        Some(Decision::Abort(CloseReason::HostDenied(acl.into())))
    }

    fn get_certificate_principal(&self) -> Option<String> {
        self.is_named_by_certificate.then(|| get_certificate_principal(&self.info.cluster, &self.info.peer))?
    }

    fn renew_proxy_session(&mut self, now: Instant) -> Option<Decision> {
        let proxy_session = self.proxy_session.as_mut().filter(|proxy_session| proxy_session.is_renewable())?;
        if self.session.is_none_or(|session| now < session.renew_at) {
            return None;
        }
        let decision = proxy_session.begin_renewal(&self.info.cluster, now);
        if matches!(decision, Decision::SendInternal { .. }) {
            self.state = AuthState::Renewing { sent_at: now };
        }
        Some(decision)
    }

    /// Handles the client's SaslHandshake or SaslAuthenticate request.
    pub fn handle_request(
        &mut self,
        request: Request,
        header: &RequestHeader,
        frame: &[u8],
        now: Instant,
    ) -> Result<Decision, WireError> {
        if self.proxy_session.is_some() {
            tracing::warn!("a client tried to log in, but weir does that for it; set security.protocol without SASL");
            let response = sasl::encode_error_response(request.meta, "weir logs in for its clients")?;
            return Ok(Decision::Respond { length: request.length, response });
        }
        if request.meta.api() == Some(ApiKey::SaslHandshake) {
            self.login_deadline.get_or_insert(now + LOGIN_TIMEOUT);
            let exchange = SaslExchange::new(sasl::parse_mechanism(header, frame)?);
            let login = ClientLogin { exchange, has_raw_tokens: request.meta.version == 0 };
            self.state = AuthState::AwaitingHandshake(Box::new(login));
        } else {
            if let AuthState::AwaitingClient(login) = &mut self.state {
                login
                    .exchange
                    .handle_client_token(sasl::parse_token(header, frame)?, &self.info.cluster.settings.token_claim);
            }
            self.state = AuthState::AwaitingToken { login: self.take_login(), sent_at: now };
        }
        Ok(Decision::forward(request, None))
    }

    /// Handles the response to [`Self::handle_request`]. The client receives it only through the returned decision.
    pub fn handle_response(&mut self, meta: RequestMeta, frame: &[u8], now: Instant) -> Result<Decision, WireError> {
        let AuthState::AwaitingToken { sent_at, .. } = self.state else {
            let is_success = sasl::is_success(meta, frame)?;
            if let Some(login) = self.take_login().filter(|_| is_success) {
                self.state = AuthState::AwaitingClient(login);
                self.info.cluster.state.set_sasl_requirement(SaslRequirement::Required);
            }
            return Ok(Decision::respond(frame.to_vec()));
        };
        let mut response = AuthenticateResponse::parse(meta, frame)?;
        let lifetime = response.session_lifetime();
        if let Some(lifetime) = lifetime {
            response.set_session_lifetime(session::compute_reported_lifetime(lifetime));
        }
        let Ok(token) = response.as_result() else {
            self.info.cluster.meter.health.count_login("failed");
            self.state = self.take_login().map_or(AuthState::Idle, AuthState::AwaitingClient);
            return Ok(Decision::respond(frame.to_vec()));
        };
        self.session = lifetime.map(|lifetime| SaslSession::new(sent_at, lifetime));
        Ok(self.handle_broker_token(token, DeferredSaslResponse::Authenticate(meta, response.encode_frame(meta)?), now))
    }

    pub fn is_awaiting_raw_token(&self) -> bool {
        matches!(self.state, AuthState::AwaitingRawToken(_))
    }

    /// Handles the broker's token at the start of `input`, and returns its frame length.
    pub fn handle_raw_token(&mut self, input: &[u8], now: Instant) -> Result<(usize, Decision), WireError> {
        let token = sasl::parse_raw_token(input)?;
        let frame = &input[..frame::SIZE_PREFIX_LEN + token.len()];
        Ok((frame.len(), self.handle_broker_token(token, DeferredSaslResponse::RawToken(frame.to_vec()), now)))
    }

    fn handle_broker_token(&mut self, token: &[u8], response: DeferredSaslResponse, now: Instant) -> Decision {
        if let Some(mut login) = self.take_login() {
            if !login.exchange.handle_broker_token(token) {
                self.state = AuthState::AwaitingClient(login);
            } else if self.status != LoginStatus::Authenticated {
                return self.begin_resolution(PrincipalResolution::for_client_login(&login.exchange, response, now));
            }
        }
        Decision::respond(response.into_bytes())
    }

    fn begin_resolution(&mut self, resolution: PrincipalResolution) -> Decision {
        self.is_iam_login = resolution.is_iam_login();
        self.state = AuthState::Resolving(Box::new(resolution));
        resolution::request_login_check()
    }

    pub fn handle_internal_response(
        &mut self,
        kind: AuthRequestKind,
        meta: RequestMeta,
        frame: &[u8],

        now: Instant,
    ) -> Result<Vec<Decision>, WireError> {
        use AuthRequestKind::*;

        let step = match (kind, &mut self.state) {
            (LoginCheck, AuthState::Resolving(resolution)) => {
                resolution.handle_login_check(meta, frame, &self.info, now)?
            }
            (Principal, AuthState::Resolving(resolution)) => resolution.handle_principal(meta, frame, &self.info),
            (BrokerList, AuthState::Resolving(_)) => ResolutionStep::RespondAndClose(CloseReason::DiscoveryComplete),
            (RenewalHandshake, AuthState::Renewing { sent_at })
                if let Some(proxy_session) = &mut self.proxy_session =>
            {
                *sent_at = now;
                return Ok(vec![proxy_session.handle_handshake_response(meta, frame, &self.info.route, now)]);
            }
            (RenewalToken, &mut AuthState::Renewing { sent_at }) => {
                self.state = AuthState::Idle;
                match proxy_session::parse_session_lifetime(meta, frame) {
                    Ok(lifetime) => self.session = lifetime.map(|lifetime| SaslSession::new(sent_at, lifetime)),
                    Err(reason) => return Ok(vec![Decision::Abort(reason)]),
                }
                return Ok(Vec::new());
            }
            _ => return Ok(Vec::new()),
        };
        Ok(self.apply_resolution_step(step))
    }

    pub fn handle_replay_result(&mut self, arn: Result<Option<String>, UpstreamError>) -> Vec<Decision> {
        let AuthState::Resolving(resolution) = &mut self.state else { return Vec::new() };
        let step = resolution.handle_replay_result(arn, &self.info);
        self.apply_resolution_step(step)
    }

    fn apply_resolution_step(&mut self, step: ResolutionStep) -> Vec<Decision> {
        let conclusion = match step {
            ResolutionStep::Continue(decision) => return vec![decision],
            ResolutionStep::RespondAndClose(reason) => Decision::Abort(reason),
            ResolutionStep::Resolved { principal, source } => {
                tracing::debug!(user = principal, route = source, "logged in");
                self.info.cluster.meter.health.count_login(source);
                (self.status, self.is_named_by_certificate) = (LoginStatus::Authenticated, false);
                Decision::SetPrincipal(principal)
            }
        };
        let AuthState::Resolving(resolution) = std::mem::take(&mut self.state) else { return vec![conclusion] };
        resolution.into_decisions().chain([conclusion]).collect()
    }

    /// Returns the reason to abort, if the client's login or the principal's resolution has timed out.
    pub fn check_timeout(&self, now: Instant) -> Option<CloseReason> {
        self.get_timeout_deadline().filter(|deadline| now >= *deadline).map(|_| match self.state {
            // Closing without a response makes the client retry. It would treat an error response as fatal.
            AuthState::Resolving(_) => {
                CloseReason::PrincipalUnresolved("the broker did not return the principal in time".into())
            }
            _ => CloseReason::LoginTimeout,
        })
    }

    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let renewal_at = self.proxy_session.as_ref().and_then(|proxy_session| proxy_session.next_deadline(now));
        self.get_timeout_deadline().into_iter().chain(renewal_at).min()
    }

    fn get_timeout_deadline(&self) -> Option<Instant> {
        if let AuthState::Resolving(resolution) = &self.state {
            return resolution.deadline();
        }
        // The end of a Kerberos login is visible only from the client's next request, which may come much later.
        let may_be_complete = |login: &ClientLogin| {
            login.exchange.has_started_exchange() && !login.exchange.has_response_to_every_token()
        };
        self.login_deadline.filter(|_| self.is_login_pending() && !self.get_login().is_some_and(may_be_complete))
    }

    /// `is_open` tells whether the connection had not started to close before this.
    pub fn abort_login(&mut self, is_open: bool) {
        self.login_deadline = None;
        if let AuthState::Resolving(resolution) = &self.state {
            // Some brokers close the connection on the query. If it was closing anyway, that proves nothing.
            if resolution.is_querying_principal() && is_open {
                self.info.cluster.state.record_principal_query_failure();
            }
            self.state = AuthState::Idle;
        }
    }

    pub fn record_charged_request(&mut self, direction: Direction) {
        if direction != Direction::Other && self.status == LoginStatus::Unauthenticated {
            self.status = LoginStatus::Anonymous;
        }
    }

    /// Call when the broker serves a request that it would reject before a required login.
    pub fn record_served_request(&self) {
        if self.status != LoginStatus::Authenticated && !matches!(self.state, AuthState::Resolving(_)) {
            self.info.cluster.state.set_sasl_requirement(SaslRequirement::NotRequired);
        }
    }

    /// Whether the broker is expected to reject this connection's requests until it logs in.
    pub fn is_login_pending(&self) -> bool {
        self.status == LoginStatus::Unauthenticated
            && matches!(
                self.info.cluster.state.sasl_requirement(),
                SaslRequirement::Suspected | SaslRequirement::Required
            )
    }

    pub fn get_login_kind(&self) -> LoginKind {
        match self.status == LoginStatus::Authenticated && self.proxy_session.is_none() {
            false => LoginKind::None,
            true if self.is_iam_login => LoginKind::Iam,
            true => LoginKind::Sasl,
        }
    }

    /// Whether the principal can no longer change.
    pub fn has_final_principal(&self) -> bool {
        self.status == LoginStatus::Authenticated
            || (matches!(self.state, AuthState::Idle)
                && self.info.cluster.state.sasl_requirement() == SaslRequirement::NotRequired)
    }

    /// Whether the broker is certain to serve a request that the proxy sends now.
    pub fn allows_internal_request(&self, now: Instant) -> bool {
        matches!(self.state, AuthState::Idle) && self.session.is_none_or(|session| now < session.hold_deadline)
    }

    /// Whether the client is due a response that is not in the pipeline's queue.
    pub fn has_pending_response(&self) -> bool {
        matches!(self.state, AuthState::Resolving(_) | AuthState::AwaitingRawToken(_))
    }

    /// The SASL session, unless the proxy will renew it.
    pub fn client_session(&self) -> Option<&SaslSession> {
        self.session.as_ref().filter(|_| !self.proxy_session.as_ref().is_some_and(|session| session.is_renewable()))
    }

    fn get_login(&self) -> Option<&ClientLogin> {
        match &self.state {
            AuthState::AwaitingHandshake(login)
            | AuthState::AwaitingClient(login)
            | AuthState::AwaitingRawToken(login) => Some(login),
            AuthState::AwaitingToken { login, .. } => login.as_deref(),
            _ => None,
        }
    }

    /// Returns to `Idle`.
    fn take_login(&mut self) -> Option<Box<ClientLogin>> {
        match std::mem::take(&mut self.state) {
            AuthState::AwaitingHandshake(login)
            | AuthState::AwaitingClient(login)
            | AuthState::AwaitingRawToken(login) => Some(login),
            AuthState::AwaitingToken { login, .. } => login,
            _ => None,
        }
    }
}
