//! Resolves a connection's principal and client.id to budgets and usage counters.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use enum_map::EnumMap;
use weir_meter::UsageRecorder;
use weir_quota::{Budget, ClientKey, ConnectionPermit, Direction, Key, Mode, QuotaSubject};

use super::activity::ActivityTracker;
use super::context::ConnectionInfo;
use super::gate::ClientNames;
use crate::close::CloseReason;
use crate::runtime::holder_table::Holder;

/// What one client's requests in one direction are charged to.
#[derive(Debug, Clone)]
pub(super) struct Account {
    /// `None` if no rule applies.
    pub budget: Option<Budget>,
    pub shadow_budget: Option<Budget>,
    pub has_topic_limits: bool,
    /// Whether `budget` includes a key that was passed to [`Accounts::resolve_guard_account`].
    pub has_enforced_guard: bool,
    /// Identifies the client in the queues of topic budgets.
    pub client: ClientKey,
    /// The same without the client.id.
    pub principal: ClientKey,
    /// The brokers whose buckets are charged.
    pub broker_ids: Arc<[i32]>,
    pub usage: UsageRecorder,
}

impl Account {
    /// Attributes the client's waits and refusals to the limit that constrains it most, until `until`.
    pub fn record_throttle_cause(&self, until: Instant, now: Instant) {
        if let Some(budget) = &self.budget {
            self.usage.record_throttle_cause(Mode::Enforce, budget.get_binding_limit(now), until);
        }
    }

    /// The same account, with admission also waiting for `topic_budget`.
    pub fn with_topic_gate(&self, topic_budget: &Budget) -> Self {
        Self { budget: Some(Budget::with_topic_gate(self.budget.as_ref(), topic_budget)), ..self.clone() }
    }
}

/// Whether the connection counts towards `max_connections`.
#[derive(Default)]
enum PermitState {
    /// The client.id is not known yet.
    #[default]
    Unclaimed,
    Held {
        _permit: ConnectionPermit,
    },
    /// The client has closed the connection.
    Released,
}

/// Caches a connection's accounts until its client.id or the rules change.
pub(super) struct Accounts {
    pub activity: ActivityTracker,
    principal: String,
    client_id: Box<[u8]>,
    permit: PermitState,
    generation: u64,
    cache: AccountCache,
}

#[derive(Default)]
struct AccountCache {
    by_direction: EnumMap<Direction, Option<Arc<Account>>>,
    /// Allocated only if a rule for a guard key applies to the client.
    by_guard: Option<Box<EnumMap<Key, Option<Arc<Account>>>>>,
    /// Bit `key as usize` is set once `by_guard` is valid for `key`.
    resolved_guards: u16,
}

const _: () = assert!(Key::ALL.len() <= u16::BITS as usize);

impl Accounts {
    pub fn new(address: IpAddr) -> Self {
        let (principal, client_id, permit, generation, cache) = Default::default();
        Self { activity: ActivityTracker::new(address), principal, client_id, permit, generation, cache }
    }

    pub fn set_principal(&mut self, principal: String) {
        (self.client_id, self.permit, self.cache) = Default::default();
        self.principal = principal;
    }

    pub fn principal(&self) -> &str {
        &self.principal
    }

    pub fn client_id(&self) -> &[u8] {
        &self.client_id
    }

    /// Fails if this connection would exceed `max_connections` for `client_id`.
    pub fn set_client_id(&mut self, info: &ConnectionInfo, client_id: &[u8], now: Instant) -> Result<(), CloseReason> {
        if matches!(self.permit, PermitState::Unclaimed) || *self.client_id != *client_id {
            (self.client_id, self.cache) = (client_id.into(), AccountCache::default());
            let (user, cluster) = (&*self.principal, &info.cluster);
            let subject = QuotaSubject::Client { user, client_id };
            let tenant = cluster.quotas.find_tenant(subject).unwrap_or_default();
            self.activity.set_client(&cluster.meter.get_client_recorder(Direction::Other, user, client_id, &tenant));
            if !matches!(self.permit, PermitState::Released) {
                self.permit = PermitState::Unclaimed;
                let names = ClientNames { address: info.peer.address, user: Some(user), client_id: Some(client_id) };
                self.permit = PermitState::Held { _permit: names.acquire_connection_permit(cluster, now)? };
            }
        }
        Ok(())
    }

    /// Whether the principal and the first client.id are known.
    pub fn is_identified(&self) -> bool {
        !matches!(self.permit, PermitState::Unclaimed)
    }

    pub fn compute_holder(&self, info: &ConnectionInfo) -> Holder {
        let holder = Holder::from_address(info.peer.address);
        if self.is_identified() { holder.with_identity(&self.principal, &self.client_id) } else { holder }
    }

    /// Call when the connection closes. One that never identified itself is counted under its address.
    pub fn record_close(&mut self, info: &ConnectionInfo) {
        if !self.activity.has_client() {
            self.activity.set_client(&info.cluster.meter.get_unidentified_recorder(info.peer.address));
        }
    }

    pub fn release_permit(&mut self) {
        self.permit = PermitState::Released;
    }

    pub fn count_request(&self, direction: Direction) {
        self.cache.by_direction[direction].as_ref().inspect(|account| account.usage.add_requests(1));
    }

    /// Returns the account of the last client.id under the current rules.
    pub fn resolve_account(&mut self, info: &ConnectionInfo, direction: Direction, now: Instant) -> Arc<Account> {
        self.invalidate_stale_cache(info);
        let ConnectionInfo { cluster, route, .. } = info;
        Arc::clone(self.cache.by_direction[direction].get_or_insert_with(|| {
            let (user, client_id, quotas) = (&*self.principal, &*self.client_id, &cluster.quotas);
            let subject = QuotaSubject::Client { user, client_id };
            let broker_ids = cluster.registry.get_charged_brokers(route);
            let [budget, shadow_budget] = [Mode::Enforce, Mode::Shadow]
                .map(|mode| quotas.resolve_budget(mode, direction, subject, &broker_ids, now));
            let tenant = quotas.find_tenant(subject).unwrap_or_default();
            let usage = cluster.meter.get_client_recorder(direction, user, client_id, &tenant);
            // The tenant may have changed with the rules.
            self.activity.set_client(&usage);
            Arc::new(Account {
                budget,
                shadow_budget,
                has_topic_limits: quotas.has_topic_limits(direction, subject),
                has_enforced_guard: false,
                client: ClientKey::new(user, client_id),
                principal: ClientKey::new(user, b""),
                broker_ids: broker_ids.into(),
                usage,
            })
        }))
    }

    /// Returns an account whose budgets have the buckets of `key`, or `None` if no enforced or shadow rule for `key`
    /// applies. Each admission costs 1 of the rate. Waits are metered under [`Direction::Other`]. If `key` limits a
    /// kind of request, the budgets also have the buckets that limit all requests.
    pub fn resolve_guard_account(&mut self, info: &ConnectionInfo, key: Key, now: Instant) -> Option<Arc<Account>> {
        self.invalidate_stale_cache(info);
        let key_bit = 1 << key as usize;
        if self.cache.resolved_guards & key_bit == 0 {
            let (base, quotas) = (self.resolve_account(info, Direction::Other, now), &info.cluster.quotas);
            let subject = QuotaSubject::Client { user: &self.principal, client_id: &self.client_id };
            let resolve_budgets = |keys: &[Key]| {
                Mode::ALL.map(|mode| {
                    let keys = keys.iter().copied();
                    quotas.resolve_budget_for_keys(keys, mode, Direction::Other, subject, &base.broker_ids, now)
                })
            };
            let own_budgets = resolve_budgets(&[key]);
            if own_budgets.iter().any(Option::is_some) {
                let has_enforced_guard = own_budgets[0].is_some();
                let [budget, shadow_budget] = match key {
                    Key::MetadataRequestRate | Key::OffsetCommitRate | Key::GroupJoinRate => {
                        resolve_budgets(&[Key::RequestPercentage, Key::RequestRate, key])
                    }
                    _ => own_budgets,
                };
                let account = Account { budget, shadow_budget, has_enforced_guard, ..Account::clone(&base) };
                self.cache.by_guard.get_or_insert_default()[key] = Some(Arc::new(account));
            }
            self.cache.resolved_guards |= key_bit;
        }
        self.cache.by_guard.as_ref()?[key].clone()
    }

    fn invalidate_stale_cache(&mut self, ConnectionInfo { cluster, route, .. }: &ConnectionInfo) {
        // The broker behind a bootstrap address may become known after the connection is made.
        let registry_generation = if route.broker_id.is_none() { cluster.registry.generation() } else { 0 };
        let generation = cluster.quotas.generation() + registry_generation;
        if std::mem::replace(&mut self.generation, generation) != generation {
            self.cache = AccountCache::default();
        }
    }
}
