//! The last step of principal resolution, for an accepted login whose principal the broker did not report.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::ClaimedIdentity;
use crate::claim::decode_account_id;

#[derive(Clone, Default)]
pub struct IdentityPolicy {
    /// `identity.map`: principals for logins whose token does not name one.
    pub map: Vec<(IdentityMatcher, String)>,
    /// `None` if `identity.unresolved` is not set.
    pub unresolved: Option<UnresolvedAction>,
}

#[derive(Clone, PartialEq, Eq)]
pub enum IdentityMatcher {
    AccessKey(String),
    Certificate(String),
    Source(IpNet),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum UnresolvedAction {
    Share,
    Refuse,
}

/// What is known about a client independently of its login.
#[derive(Debug, Clone)]
pub struct PeerInfo {
    pub address: IpAddr,
    /// The subject of the client's verified certificate.
    pub subject: Option<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum ResolvedPrincipal {
    Claimed(String),
    Mapped(String),
    /// A placeholder name that unresolved logins share.
    Unresolved(String),
    Rejected(&'static str),
}

const UNRESOLVED_USER: &str = "<unresolved>";

impl IdentityPolicy {
    /// The last argument says whether any quota rule names an ARN, and whether any names another kind of user.
    pub fn resolve_principal(
        &self,
        claim: &ClaimedIdentity,
        peer: &PeerInfo,
        [has_arn_rules, has_other_user_rules]: [bool; 2],
    ) -> ResolvedPrincipal {
        let (key, could_bypass_rule) = match claim {
            ClaimedIdentity::User(name) => return ResolvedPrincipal::Claimed(name.clone()),
            ClaimedIdentity::Ambiguous => {
                return ResolvedPrincipal::Rejected("weir refuses a login that can be read in more than one way");
            }
            ClaimedIdentity::AccessKey(key) => (Some(key), has_arn_rules),
            ClaimedIdentity::Opaque => (None, has_arn_rules || has_other_user_rules),
        };
        let matches = self.map.iter().filter_map(|(matcher, principal)| {
            let priority = match matcher {
                IdentityMatcher::AccessKey(mapped) => (Some(mapped) == key).then_some(u8::MAX),
                IdentityMatcher::Certificate(mapped) => (Some(mapped) == peer.subject.as_ref()).then_some(u8::MAX - 1),
                IdentityMatcher::Source(network) => network.contains(&peer.address).then_some(network.prefix_len()),
            };
            Some((priority?, principal))
        });
        if let Some((_, principal)) = matches.max_by_key(|(priority, _)| *priority) {
            return ResolvedPrincipal::Mapped(principal.clone());
        }
        if self.unresolved.map_or(could_bypass_rule, |action| action == UnresolvedAction::Refuse) {
            return ResolvedPrincipal::Rejected(
                "weir cannot tell which principal this login has, so it cannot apply quotas that name one; \
                 see identity.unresolved, identity.map and identity.ask_by_reauthentication",
            );
        }
        ResolvedPrincipal::Unresolved(match key.and_then(|key| decode_account_id(key)) {
            Some(account) => format!("{UNRESOLVED_USER}:{account:012}"),
            None => UNRESOLVED_USER.into(),
        })
    }
}

/// Returns the new principal from a broker's error message for a change of principal during re-authentication.
pub fn parse_changed_principal(message: &str) -> Option<&str> {
    let (_, principals) = message.split_once("Cannot change principals during re-authentication from ")?;
    // Each principal has the form TYPE.NAME, and an ARN contains no space.
    Some(principals.split_once(": ")?.1.split_once('.')?.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Encodes the account 111122223333.
    const KEY: &str = "ASIARTX3GSDSQAAAAAAA";

    fn resolve_principal(
        policy: &IdentityPolicy,
        claim: ClaimedIdentity,
        address: &str,
        subject: Option<&str>,
    ) -> ResolvedPrincipal {
        policy.resolve_principal(
            &claim,
            &PeerInfo { address: address.parse().unwrap(), subject: subject.map(Into::into) },
            [false; 2],
        )
    }

    #[test]
    fn identity_map_prefers_key_then_certificate_then_longest_prefix() {
        let map = [
            (IdentityMatcher::Source("10.1.0.0/16".parse().unwrap()), "narrow"),
            (IdentityMatcher::AccessKey(KEY.into()), "key"),
            (IdentityMatcher::Certificate("CN=a".into()), "certificate"),
            (IdentityMatcher::Source("10.0.0.0/8".parse().unwrap()), "wide"),
        ];
        let policy = IdentityPolicy {
            map: map.map(|(matcher, name)| (matcher, name.into())).into(),
            ..IdentityPolicy::default()
        };
        for (key, address, subject, name) in [
            (KEY, "10.1.0.1", Some("CN=a"), "key"),
            ("other", "10.1.0.1", Some("CN=a"), "certificate"),
            ("other", "10.1.0.1", None, "narrow"),
            ("other", "10.2.0.1", Some("CN=b"), "wide"),
        ] {
            assert_eq!(
                resolve_principal(&policy, ClaimedIdentity::AccessKey(key.into()), address, subject),
                ResolvedPrincipal::Mapped(name.into())
            );
        }
    }

    #[test]
    fn unresolved_login_that_could_bypass_rule_is_rejected_by_default() {
        let resolve_key = |has_arn_rules, unresolved| {
            let policy = IdentityPolicy { unresolved, ..IdentityPolicy::default() };
            let peer = PeerInfo { address: [10, 0, 0, 1].into(), subject: None };
            policy.resolve_principal(&ClaimedIdentity::AccessKey(KEY.into()), &peer, [has_arn_rules, false])
        };
        let placeholder = ResolvedPrincipal::Unresolved("<unresolved>:111122223333".into());
        assert_eq!(resolve_key(false, None), placeholder);
        assert_eq!(resolve_key(true, Some(UnresolvedAction::Share)), placeholder);
        for rejected in [resolve_key(true, None), resolve_key(false, Some(UnresolvedAction::Refuse))] {
            assert!(
                matches!(rejected, ResolvedPrincipal::Rejected(message) if message.contains("identity.unresolved"))
            );
        }
    }
}
