//! The `search` parameter: text that a name or a limit must contain, ignoring case and surrounding whitespace.

use std::collections::HashSet;

use weir_meter::shorten_name;
use weir_quota::Pattern;

use super::{ClientLoad, FlowStatus, LimitStatus, TenantStatus};
use crate::findings::FindingStatus;

/// An empty search matches everything.
#[derive(Default)]
pub(super) struct Search(String);

impl Search {
    pub fn new(text: &str) -> Self {
        Self(shorten_name(text.trim().as_bytes()).to_lowercase())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches_text(&self, text: &str) -> bool {
        self.is_empty() || text.to_lowercase().contains(&self.0)
    }

    pub fn matches_flow(&self, flow: &FlowStatus) -> bool {
        let names = [&flow.user, &flow.client_id, &flow.tenant].into_iter().chain(&flow.topic).chain(&flow.topics);
        names.map(String::as_str).chain(flow.iter_causes()).any(|text| self.matches_text(text))
    }

    pub fn matches_finding(&self, FindingStatus { user, client_id, tenant, kind, .. }: &FindingStatus) -> bool {
        self.matches_pattern(user)
            || self.matches_pattern(client_id)
            || self.matches_text(tenant)
            || self.matches_text(kind)
    }

    /// Keeps the limits that match, and those that throttle one of `clients`.
    pub fn retain_limits(&self, limits: &mut Vec<LimitStatus>, clients: &[FlowStatus]) {
        let causes: HashSet<_> = clients.iter().flat_map(FlowStatus::iter_causes).collect();
        limits.retain(|limit| self.matches_text(&limit.rule) || causes.contains(limit.rule.as_str()));
    }

    /// Keeps the tenants that match, and those of `clients`.
    pub fn retain_tenants(&self, tenants: &mut Vec<TenantStatus>, clients: &[FlowStatus]) {
        let names: HashSet<_> = clients.iter().map(|client| &client.tenant).collect();
        tenants.retain(|tenant| self.matches_text(&tenant.name) || names.contains(&tenant.name));
    }

    /// Keeps the entries that match, and those of `clients`.
    pub fn retain_load(&self, loads: &mut Vec<ClientLoad>, clients: &[FlowStatus]) {
        if !self.is_empty() {
            let keys: HashSet<_> = clients.iter().map(FlowStatus::get_client_key).collect();
            loads.retain(|ClientLoad { user, client_id, tenant, .. }| {
                [user, client_id, tenant].into_iter().any(|name| self.matches_text(name))
                    || keys.contains(&(user.as_str(), client_id.as_str()))
            });
        }
    }

    /// A search for `producer-7` also finds `producer-*`.
    fn matches_pattern(&self, pattern: &str) -> bool {
        self.matches_text(pattern) || matches_rule_name(&pattern.to_lowercase(), &self.0)
    }
}

/// Whether `rule_name`, in the syntax of a rule, applies to `name`.
pub(super) fn matches_rule_name(rule_name: &str, name: &str) -> bool {
    Pattern::parse(rule_name)
        .map_or_else(|| rule_name.replace("\\*", "*") == name, |pattern| pattern.matches(name.as_bytes()))
}
