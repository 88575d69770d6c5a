//! The limits in use. A budget's rate is the sum over all proxies, and is compared with the whole limit.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use weir_meter::{BucketRate, LimitRow};
use weir_quota::{BucketId, Limit, Mode, Scope};

use super::history::MAX_SAMPLES;
use super::merge::merge_by_key;
use super::snapshot::Snapshot;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct LimitStatus {
    pub rule: String,
    #[serde(default)]
    pub target: LimitTarget,
    pub key: String,
    /// `broker` if each broker has its own budgets, and otherwise `cluster`.
    #[serde(default)]
    pub scope: String,
    pub shadow: bool,
    /// `value`, `allowed`, `rate` and `headroom` describe the busiest budget, in the unit of `key`.
    pub value: f64,
    /// Below `value` if other tenants have the remainder or, in the status of one proxy, other proxies.
    pub allowed: f64,
    pub rate: f64,
    /// `allowed` less `rate`. Zero while the limit is throttling.
    #[serde(default)]
    pub headroom: f64,
    pub total_rate: f64,
    pub budgets: usize,
    /// The number of clients that the limit is throttling or, if `shadow` is true, would throttle.
    pub clients: usize,
    /// One `[rate, allowed]` pair per second, oldest first. For a fleet's limit with several budgets, it is an estimate.
    pub history: Vec<[f32; 2]>,
}

/// The names of a rule, in config file syntax, or else the tenant of a share. A disk guard limit has neither.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct LimitTarget {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ip: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic: Option<String>,
    /// Empty for the share of the clients that are in no tenant.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<String>,
}

/// One proxy's use of a limit.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct LimitSnapshot {
    pub rule: String,
    pub target: LimitTarget,
    pub key: String,
    pub is_shadow: bool,
    pub value: f64,
    /// The busiest is first.
    pub budgets: Vec<BudgetRate>,
    pub omitted_budget_count: u32,
    pub omitted_rate: f64,
    /// That of the first budget.
    #[serde(with = "super::history")]
    pub history: Vec<[f32; 2]>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct BudgetRate {
    /// A [`BucketId`].
    pub id: String,
    pub rate: f64,
    pub allowed: f64,
}

impl LimitSnapshot {
    pub fn from_row(row: &LimitRow) -> Option<Self> {
        let busiest = row.busiest.as_ref()?;
        let name = busiest.limit.name();
        let to_budget = |&BucketRate { id, rate, allowed }| BudgetRate { id: id.to_string(), rate, allowed };
        let budgets = Vec::from_iter(row.buckets.iter().map(to_budget));
        Some(Self {
            rule: busiest.limit.to_string(),
            target: LimitTarget::from_limit(&*busiest.limit),
            key: name.key.name().into(),
            is_shadow: name.mode == Mode::Shadow,
            value: busiest.value,
            omitted_budget_count: row.budget_count.saturating_sub(budgets.len()) as u32,
            omitted_rate: (row.rate - budgets.iter().map(|budget| budget.rate).sum::<f64>()).max(0.0),
            budgets,
            history: row.history.iter().copied().collect(),
        })
    }

    /// Returns the part of the limit that concerns `budget_ids`, if any does.
    pub fn select_budgets(&self, budget_ids: &HashSet<BucketId>) -> Option<Self> {
        let is_selected =
            |budget: &&BudgetRate| budget.id.parse().is_ok_and(|id: BucketId| budget_ids.contains(&id.to_budget_id()));
        let budgets = Vec::from_iter(self.budgets.iter().filter(is_selected).cloned());
        let history = if budgets.first()?.id == self.budgets[0].id { self.history.clone() } else { Vec::new() };
        let (rule, target, key) = (self.rule.clone(), self.target.clone(), self.key.clone());
        Some(Self { rule, target, key, budgets, history, omitted_budget_count: 0, omitted_rate: 0.0, ..*self })
    }
}

impl LimitTarget {
    fn from_limit(limit: &dyn Limit) -> Self {
        let names = limit.entity().map(|entity| entity.get_names().map(|(_, name)| name.to_config_string()));
        let [user, client_id, ip, topic] = names.unwrap_or_default();
        Self { user, client_id, ip, topic, tenant: limit.tenant().map(String::from) }
    }
}

/// Returns one entry per limit, with those that are throttling first.
pub(super) fn merge_limits(snapshots: &[&Snapshot], is_fleet: bool) -> Vec<LimitStatus> {
    let mut throttled_clients = HashMap::<&str, HashSet<_>>::new();
    for client in snapshots.iter().flat_map(|snapshot| &snapshot.clients) {
        client
            .iter_causes()
            .for_each(|rule| _ = throttled_clients.entry(rule).or_default().insert(client.get_client_key()));
    }
    // The text of a rule has its value, which differs between proxies for a moment after a change.
    let mut parts_by_limit = HashMap::<_, Vec<_>>::new();
    for limit in snapshots.iter().flat_map(|snapshot| &snapshot.limits) {
        let text = (limit.target == LimitTarget::default()).then_some(&limit.rule);
        parts_by_limit.entry((&limit.target, &limit.key, limit.is_shadow, text)).or_default().push(limit);
    }
    let mut limits = Vec::from_iter(parts_by_limit.into_values().filter_map(|parts| {
        let rules: HashSet<_> = parts.iter().map(|part| part.rule.as_str()).collect();
        let clients: HashSet<_> = rules.into_iter().filter_map(|rule| throttled_clients.get(rule)).flatten().collect();
        merge_limit(&parts, clients.len(), is_fleet)
    }));
    // Utilization is reduced to a boolean, so that the order is stable between refreshes.
    let get_rank = |limit: &LimitStatus| (limit.clients == 0, limit.shadow, limit.rate < limit.allowed / 2.0);
    limits.sort_by(|left, right| (get_rank(left), &left.rule).cmp(&(get_rank(right), &right.rule)));
    limits
}

/// `parts` are the snapshots of one limit from each proxy that uses it. The first gives its value.
fn merge_limit(parts: &[&LimitSnapshot], client_count: usize, is_fleet: bool) -> Option<LimitStatus> {
    let LimitSnapshot { rule, target, key, is_shadow, value, .. } = *parts.first()?;
    // The proxies' shares sum to a rule's value only approximately, because they are sampled at different times.
    let to_allowed = |sum: f64| if is_fleet && target.tenant.is_none() { *value } else { sum.min(*value) };
    let add_budget = |sum: &mut BudgetRate, other: &BudgetRate| {
        sum.rate += other.rate;
        sum.allowed += other.allowed;
    };
    let budgets = merge_by_key(parts.iter().flat_map(|part| &part.budgets), |budget| &budget.id, add_budget);
    let get_utilization = |budget: &BudgetRate| budget.rate / to_allowed(budget.allowed).max(f64::MIN_POSITIVE);
    let busiest = budgets.iter().min_by(|left, right| get_utilization(right).total_cmp(&get_utilization(left)))?;
    let allowed = to_allowed(busiest.allowed);
    let is_cluster_scope = busiest.id.parse().is_ok_and(|id: BucketId| id == id.to_budget_id());
    // Older samples are known only for the proxy that is asked.
    let history = sum_histories(parts, &busiest.id, if is_fleet { MAX_SAMPLES } else { usize::MAX }).into_iter();
    let omitted_budget_count: usize = parts.iter().map(|part| part.omitted_budget_count as usize).sum();
    Some(LimitStatus {
        rule: rule.clone(),
        target: target.clone(),
        key: key.clone(),
        scope: if is_cluster_scope { Scope::Cluster } else { Scope::Broker }.name().into(),
        shadow: *is_shadow,
        value: *value,
        allowed,
        rate: busiest.rate,
        headroom: if client_count > 0 { 0.0 } else { (allowed - busiest.rate).max(0.0) },
        total_rate: budgets.iter().map(|budget| budget.rate).chain(parts.iter().map(|part| part.omitted_rate)).sum(),
        budgets: budgets.len() + omitted_budget_count,
        clients: client_count,
        history: history.map(|[rate, allowed]| [rate, to_allowed(allowed.into()) as f32]).collect(),
    })
}

/// Returns the history of the budget `id`, or nothing if a proxy lacks its part. A proxy keeps the history of only its
/// busiest budget, which is scaled to the current rate of `id`.
fn sum_histories(parts: &[&LimitSnapshot], id: &str, max_samples: usize) -> Vec<[f32; 2]> {
    let mut sums = Vec::<[f32; 2]>::new();
    for LimitSnapshot { budgets, history, .. } in parts {
        let Some(index) = budgets.iter().position(|budget| budget.id == id) else { continue };
        if history.is_empty() {
            return Vec::new();
        }
        let scale = if index == 0 { 1.0 } else { (budgets[index].rate / budgets[0].rate).min(1.0) as f32 };
        sums.resize(sums.len().max(history.len().min(max_samples)), [0.0; 2]);
        for (sum, [rate, allowed]) in sums.iter_mut().zip(history.iter().rev()) {
            *sum = [sum[0] + scale * rate, sum[1] + allowed];
        }
    }
    sums.reverse();
    sums
}
