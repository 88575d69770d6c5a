//! Checks that the fleet belongs to this Kafka cluster, and that its proxies agree.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use weir_proxy::ClusterObserver;
use weir_store::{ClusterClaim, ClusterIdentity, FileQuotas, FleetError, FleetStore, MemberRecord, MemberRegistry};

use super::Report;
use crate::config_digest::compute_config_digest;

/// Equal to the threshold of the alert WeirFleetConfigDiffers.
const MAX_DISAGREEMENT_SECONDS: u64 = 900;
const MAX_LISTED_GROUPS: usize = 10;
const MAX_LISTED_NAMES: usize = 3;
const CONFIG_FIX: &str = "Give every proxy the same [[quota]], [[tenant]], [capacity], mode and window.";

/// Reports nothing if the store cannot be read, because the check of the store reports that.
pub(super) fn check_membership(report: &mut Report, fleet: &FleetStore, cluster: &ClusterObserver, file: &FileQuotas) {
    let proxy = ClusterIdentity { cluster_id: cluster.get_cluster_id(), addresses: cluster.list_addresses() };
    if check_owner(report, fleet, &proxy).is_ok_and(|is_member| is_member) {
        match MemberRegistry::list_members(fleet) {
            Ok(members) => check_agreement(report, &members, &compute_config_digest(file)),
            Err(cause) => report.record_warning(
                format!("The fleet's proxies cannot be listed: {cause}"),
                "Allow the fleet store's user GET and BITFIELD on the fleet's demand:* keys.",
            ),
        }
    }
}

/// Returns whether the fleet belongs to the cluster `proxy`.
fn check_owner(report: &mut Report, fleet: &FleetStore, proxy: &ClusterIdentity) -> Result<bool, FleetError> {
    let Some(owner) = ClusterClaim::read_owner(fleet)? else {
        report.record_pass("The fleet belongs to no Kafka cluster yet. The first proxy to start will claim it.");
        return Ok(false);
    };
    let is_member = owner.matches_cluster(proxy);
    let mismatch = format!("The fleet belongs to {owner}, but upstream.bootstrap is {proxy}.");
    match (is_member, &proxy.cluster_id) {
        (true, _) => report.record_pass(format!("The fleet belongs to {owner}, which matches upstream.bootstrap.")),
        (false, Some(_)) => report.record_failure(mismatch, proxy.describe_mismatch_fix()),
        (false, None) => report.record_warning(mismatch, proxy.describe_mismatch_fix()),
    }
    Ok(is_member)
}

fn check_agreement(report: &mut Report, members: &[MemberRecord], file_digest: &str) {
    let configs = describe_groups(members, |member| &member.config_digest);
    let age_seconds = members.iter().map(|member| member.config_disagreement_seconds).max().unwrap_or(0);
    let difference = format!("The fleet's configs differ: {}. This file is {file_digest}.", configs.join("; "));
    match &configs[..] {
        [] => return report.record_pass("No proxy is running in the fleet."),
        [config] if members[0].config_digest == file_digest => {
            report.record_pass(format!("The fleet has this file's config: {config}."))
        }
        [config] => report.record_warning(
            format!("This file's config is {file_digest}, but the fleet has {config}."),
            format!("{CONFIG_FIX} This is expected before a rollout."),
        ),
        _ if age_seconds > MAX_DISAGREEMENT_SECONDS => report.record_failure(
            format!("{difference} No rollout has progressed for {} min.", age_seconds / 60),
            CONFIG_FIX,
        ),
        _ => report.record_warning(difference, format!("{CONFIG_FIX} This is expected during a rollout.")),
    }
    match &describe_groups(members, |member| &member.version)[..] {
        [version] => report.record_pass(format!("The fleet has one version: {version}.")),
        versions => report.record_warning(
            format!("The fleet's versions differ: {}.", versions.join("; ")),
            "Upgrade the remaining proxies. This is expected during an upgrade.",
        ),
    }
}

/// Describes each group of members with an equal value, largest first. Text from the store is truncated.
fn describe_groups(members: &[MemberRecord], get_value: fn(&MemberRecord) -> &String) -> Vec<String> {
    let mut names_by_value = BTreeMap::<_, Vec<_>>::new();
    for member in members {
        names_by_value.entry(get_value(member)).or_default().push(format!("{:.100}", member.name));
    }
    let mut groups = Vec::from_iter(names_by_value);
    groups.sort_by_key(|(_, names)| Reverse(names.len()));
    let describe_group = |(value, names): (&String, Vec<String>)| match names.split_at_checked(MAX_LISTED_NAMES) {
        Some((listed, rest @ [_, ..])) => format!("{value:.40} on {} and {} more", listed.join(", "), rest.len()),
        _ => format!("{value:.40} on {}", names.join(", ")),
    };
    groups.into_iter().take(MAX_LISTED_GROUPS).map(describe_group).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_members(config_disagreement_seconds: u64) -> Vec<MemberRecord> {
        let build_member = |index| MemberRecord {
            name: format!("node-{index}"),
            config_digest: if index == 7 { "aaaa" } else { "bbbb" }.into(),
            config_disagreement_seconds,
            ..MemberRecord::default()
        };
        (0..500).map(build_member).collect()
    }

    #[test]
    fn groups_name_outliers_and_abbreviate_majority() {
        let groups = describe_groups(&build_members(0), |member| &member.config_digest);
        assert_eq!(groups, ["bbbb on node-0, node-1, node-2 and 496 more", "aaaa on node-7"]);
    }

    #[test]
    fn only_persistent_difference_fails() {
        for (age_seconds, member_count, expected_failure_count) in [(900, 500, 0), (901, 500, 1), (901, 7, 0)] {
            let mut report = Report::default();
            check_agreement(&mut report, &build_members(age_seconds)[..member_count], "bbbb");
            assert_eq!(report.failure_count, expected_failure_count, "{age_seconds} s, {member_count} members");
        }
    }
}
