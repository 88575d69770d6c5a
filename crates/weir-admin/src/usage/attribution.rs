//! Decides which tenant stored usage belongs to, and which usage a token may see.

use std::collections::HashMap;
use std::time::Duration;

use serde::Deserialize;
use utoipa::ToSchema;
use weir_meter::{OVERFLOW_NAME, Subject, UNIDENTIFIED_USER, shorten_name};
use weir_quota::{QuotaSubject, Quotas, Tenants};

/// `recorded`: the client's tenant at the time. `backfill`: the same, but usage recorded with no tenant belongs to the
/// client's current tenant. `current`: the client's current tenant. Stored usage is never changed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Attribution {
    #[default]
    Recorded,
    Backfill,
    Current,
}

/// Holds a copy of the tenants, so that a reload cannot change them during a report.
pub(crate) struct TenantResolver {
    attribution: Attribution,
    memberships: Quotas,
    /// For each defined tenant, the name under which its usage is recorded.
    recorded_names: HashMap<String, String>,
}

/// The usage that a tenant's token may see.
pub(crate) struct TenantScope<'a> {
    pub resolver: &'a TenantResolver,
    pub tenant: &'a str,
}

impl TenantResolver {
    pub fn new(tenants: Tenants, attribution: Attribution) -> Self {
        let names =
            tenants.list.iter().map(|tenant| (tenant.name.clone(), shorten_name(tenant.name.as_bytes()).into()));
        let recorded_names = names.collect();
        Self { attribution, memberships: Quotas::new([], Duration::ZERO).with_tenants(tenants), recorded_names }
    }

    /// Returns the empty name for a topic, and for a client of no tenant.
    pub fn resolve_tenant<'a>(&'a self, subject: Subject<'a>) -> &'a str {
        let Subject::Client { user, client_id, tenant } = subject else { return "" };
        let keeps_tenant = match self.attribution {
            Attribution::Recorded => true,
            Attribution::Backfill => !tenant.is_empty(),
            Attribution::Current => false,
        };
        if keeps_tenant || user == UNIDENTIFIED_USER {
            return tenant;
        }
        let current_tenant = self.find_current_tenant(user, client_id);
        // An aggregate has lost the names that decide membership, unless its user alone selects a tenant.
        let is_ambiguous =
            client_id == OVERFLOW_NAME && current_tenant == self.find_current_tenant(OVERFLOW_NAME, OVERFLOW_NAME);
        if is_ambiguous { tenant } else { current_tenant }
    }

    fn find_current_tenant(&self, user: &str, client_id: &str) -> &str {
        let name = self.memberships.find_tenant(QuotaSubject::Client { user, client_id: client_id.as_bytes() });
        name.and_then(|name| self.recorded_names.get(&name)).map_or("", String::as_str)
    }
}

impl TenantScope<'_> {
    /// A tenant that is not defined, or no longer, has no usage.
    pub fn contains_subject(&self, subject: Subject) -> bool {
        self.resolver.recorded_names.get(self.tenant).is_some_and(|name| name == self.resolver.resolve_tenant(subject))
    }
}
