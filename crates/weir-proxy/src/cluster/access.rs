//! What a broker would decide from a client's certificate and address, neither of which it sees through the proxy.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use arc_swap::{ArcSwap, Guard};
use ipnet::IpNet;
use tokio::sync::SetOnce;
use weir_auth::MappingRules;
use weir_wire::access::HostAcl;

#[derive(Debug, Clone, Default)]
pub struct AccessPolicy {
    pub mapping_rules: MappingRules,
    /// The principal that the broker reports for the proxy's certificate.
    pub certificate_principal: Option<String>,
    pub host_acls: Vec<HostAcl>,
    /// The proxy's address as the brokers see it, unless there is NAT between them.
    pub local_ip: Option<IpAddr>,
}

#[derive(Default)]
pub(crate) struct SharedAccessPolicy {
    current: ArcSwap<AccessPolicy>,
    /// Advances with each update.
    generation: AtomicU32,
    /// Set after the first attempt to read the policy from the cluster, whatever its outcome.
    first_attempt_finished: SetOnce<()>,
}

impl AccessPolicy {
    /// Returns a DENY ACL that applies to the client, and that the broker will not apply.
    pub fn find_deny_acl(&self, principal: &str, address: IpAddr) -> Option<&HostAcl> {
        self.host_acls.iter().find(|acl| {
            acl.is_deny
                && acl.principal.strip_prefix("User:").is_some_and(|name| name == "*" || name == principal)
                && contains_address(acl, address)
                && !self.applies_to_proxy(acl)
        })
    }

    /// Whether the broker applies `acl` to every connection from the proxy.
    pub fn applies_to_proxy(&self, acl: &HostAcl) -> bool {
        self.local_ip.is_some_and(|address| contains_address(acl, address))
    }
}

fn contains_address(acl: &HostAcl, address: IpAddr) -> bool {
    let network = acl.host.parse::<IpNet>().or_else(|_| acl.host.parse::<IpAddr>().map(IpNet::from));
    network.is_ok_and(|network| network.contains(&address))
}

impl SharedAccessPolicy {
    pub fn new(mapping_rules: MappingRules) -> Self {
        Self { current: ArcSwap::from_pointee(AccessPolicy { mapping_rules, ..Default::default() }), ..Self::default() }
    }

    pub fn get_current(&self) -> Guard<Arc<AccessPolicy>> {
        self.current.load()
    }

    /// Read it before [`Self::get_current`].
    pub fn generation(&self) -> u32 {
        self.generation.load(Ordering::Acquire)
    }

    /// `policy` is `None` if the attempt to read it failed, which keeps the previous one.
    pub fn finish_attempt(&self, policy: Option<AccessPolicy>) {
        if let Some(policy) = policy {
            self.current.store(policy.into());
            self.generation.fetch_add(1, Ordering::Release);
        }
        let _ = self.first_attempt_finished.set(());
    }

    pub async fn wait_for_first_attempt(&self) {
        self.first_attempt_finished.wait().await;
    }
}
