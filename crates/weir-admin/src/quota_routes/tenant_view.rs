//! Which rules a tenant's token may see.

use weir_quota::{Entity, Name, QuotaSubject, Quotas};

use super::{is_specific, matches_name};
use crate::access::Caller;
use crate::api::RuleEntry;

pub(crate) struct TenantView<'a> {
    quotas: &'a Quotas,
    /// `None` for a token that sees everything.
    tenant: Option<&'a str>,
    /// Empty if the tenant is not defined.
    members: Vec<Entity>,
}

/// How a rule's entity relates to the tenant.
#[derive(PartialEq)]
enum Relation {
    /// It names the tenant or some of its members.
    Own,
    /// It applies to members and to other clients alike.
    General,
    /// It names clients that no tenant claims by that name. It may still apply to a member.
    Unclaimed,
    Foreign,
}

impl<'a> TenantView<'a> {
    pub fn new(quotas: &'a Quotas, tenant: Option<&'a str>) -> Self {
        let definition =
            tenant.and_then(|name| quotas.get_tenants().list.into_iter().find(|tenant| tenant.name == name));
        Self { quotas, tenant, members: definition.map_or_default(|tenant| tenant.members) }
    }

    pub fn from_caller(quotas: &'a Quotas, caller: &'a Caller) -> Self {
        Self::new(quotas, caller.tenant.as_deref())
    }

    pub fn is_restricted(&self) -> bool {
        self.tenant.is_some()
    }

    pub fn is_visible(&self, entity: &Entity) -> bool {
        matches!(self.classify_entity(entity), Relation::Own | Relation::General)
    }

    /// Returns `None` if `entity` is not visible. The author, reason and file of a general rule may name other teams.
    pub fn restrict_entry(&self, entity: &Entity, entry: RuleEntry) -> Option<RuleEntry> {
        match self.classify_entity(entity) {
            Relation::Own => Some(entry),
            Relation::General => Some(remove_attribution(entry)),
            Relation::Unclaimed | Relation::Foreign => None,
        }
    }

    /// Like [`Self::restrict_entry`], for a rule that is known to match a member.
    pub fn restrict_matching_entry(&self, entity: &Entity, entry: RuleEntry) -> Option<RuleEntry> {
        match self.classify_entity(entity) {
            Relation::Unclaimed => Some(remove_attribution(entry)),
            _ => self.restrict_entry(entity, entry),
        }
    }

    fn classify_entity(&self, entity: &Entity) -> Relation {
        let Some(tenant) = self.tenant else { return Relation::Own };
        let compare_owner = |owner: &str| if owner == tenant { Relation::Own } else { Relation::Foreign };
        // Addresses and topics belong to no tenant, so their names may be any team's.
        if self.members.is_empty() || is_specific(&entity.ip) || is_specific(&entity.topic) {
            return Relation::Foreign;
        } else if let Some(owner) = &entity.tenant {
            return compare_owner(owner);
        } else if !is_specific(&entity.user) && !is_specific(&entity.client_id) {
            return Relation::General;
        }
        let [user, client_id] = [&entity.user, &entity.client_id].map(to_sample_name);
        let covers_member = |member: &Entity| {
            [(&entity.user, &member.user), (&entity.client_id, &member.client_id)].into_iter().all(
                |(name, member_name)| {
                    !is_specific(name) || (is_specific(member_name) && matches_name(name, &to_sample_name(member_name)))
                },
            )
        };
        match self.quotas.find_tenant(QuotaSubject::Client { user: &user, client_id: client_id.as_bytes() }) {
            Some(owner) => compare_owner(&owner),
            None if self.members.iter().any(covers_member) => Relation::General,
            None => Relation::Unclaimed,
        }
    }
}

/// Returns a name that `name` matches, and that only equal or broader names match too.
fn to_sample_name(name: &Name) -> String {
    match name {
        Name::Absent | Name::Default => String::new(),
        Name::Exact(name) => name.to_string(),
        Name::Pattern(pattern) => pattern.to_string(),
    }
}

fn remove_attribution(entry: RuleEntry) -> RuleEntry {
    let source = if entry.entry.is_some() { "an included file".into() } else { entry.source };
    RuleEntry { source, entry: None, by: None, reason: None, ..entry }
}
