//! Finds the rules whose totals a tenant may see: those that can match no client of another tenant, or of none.

use weir_quota::{Entity, Name};

/// `own_members` and `other_members` are the member entities of the tenant and of all other tenants. If it cannot be
/// proved that `rule` is exclusive, returns false.
pub(crate) fn is_exclusive_rule(rule: &Entity, own_members: &[Entity], other_members: &[Entity]) -> bool {
    let contains_rule =
        |member: &&Entity| contains_name(&member.user, &rule.user) && contains_name(&member.client_id, &rule.client_id);
    let overlaps_rule =
        |member: &Entity| may_overlap(&member.user, &rule.user) && may_overlap(&member.client_id, &rule.client_id);
    let is_client_rule = !rule.is_ip() && !rule.is_topic();
    is_client_rule
        && own_members.iter().filter(contains_rule).any(|own| {
            other_members.iter().all(|other| own.get_precedence() < other.get_precedence() || !overlaps_rule(other))
        })
}

fn contains_name(outer: &Name, inner: &Name) -> bool {
    match (outer, inner) {
        (Name::Absent | Name::Default, _) => true,
        (Name::Pattern(pattern), Name::Exact(name)) => pattern.matches(name.as_bytes()),
        _ => outer == inner,
    }
}

fn may_overlap(left: &Name, right: &Name) -> bool {
    match (left, right) {
        (Name::Pattern(left), Name::Pattern(right)) => {
            left.prefix().starts_with(right.prefix()) || right.prefix().starts_with(left.prefix())
        }
        _ => contains_name(left, right) || contains_name(right, left),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Parses `USER/CLIENT_ID`, where either may be empty.
    fn parse_entity(text: &str) -> Entity {
        let (user, client_id) = text.split_once('/').unwrap();
        Entity::from_config_strings([user, client_id, "", ""].map(|name| (!name.is_empty()).then_some(name))).unwrap()
    }

    #[test]
    fn rule_is_exclusive_only_if_no_other_tenant_can_match_it() {
        for (rule, own_member, other_member, expected) in [
            ("alice/app", "alice/", "/app", true),
            ("pay-1/", "pay-*/", "*/", true),
            ("pay-*/", "pay-*/", "search-*/", true),
            ("pay-*/", "pay-*/", "pay-audit/", false),
            ("pay-*/", "pay-*/", "pay-audit-*/", false),
            ("p*/", "pay-*/", "bob/", false),
            ("<default>/", "alice/", "bob/", false),
            ("/app", "/app", "/web", true),
            ("/app", "/app", "bob/", false),
        ] {
            let members = [own_member, other_member].map(|member| [parse_entity(member)]);
            let is_exclusive = is_exclusive_rule(&parse_entity(rule), &members[0], &members[1]);
            assert_eq!(is_exclusive, expected, "{rule} for {own_member}, beside {other_member}");
        }
    }
}
