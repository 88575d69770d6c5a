//! The snapshots that a status is built from, and the proxies for which there is none.

use std::sync::Arc;
use std::time::Duration;

use weir_store::MemberRecord;

use super::format_count;
use super::snapshot::Snapshot;

#[derive(Clone, Default)]
pub(super) struct FleetView {
    pub members: Vec<Member>,
    /// The proxies that share limits but publish no member record.
    pub unlisted_count: usize,
    /// Why the view has only the proxy that was asked, although the fleet was requested.
    pub fleet_error: Option<FleetReadError>,
    /// `None` outside a fleet.
    pub fleet_size: Option<usize>,
    /// Whether `members` is the whole fleet.
    pub is_fleet: bool,
    /// Whether the snapshots are restricted to some clients.
    pub is_selection: bool,
}

#[derive(Clone)]
pub(super) struct Member {
    pub record: MemberRecord,
    pub is_self: bool,
    /// Its name must not be shown.
    pub is_hidden: bool,
    pub report: Result<Arc<Snapshot>, Absence>,
}

/// Why a member has no current snapshot.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Absence {
    /// The age of its last snapshot.
    Stale(Duration),
    Unpublished,
    Unreadable,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum FleetReadError {
    StoreUnavailable,
    PermissionDenied,
}

impl FleetView {
    pub fn iter_snapshots(&self) -> impl Iterator<Item = (&Member, &Snapshot)> + Clone {
        self.members.iter().filter_map(|member| Some((member, member.report.as_deref().ok()?)))
    }

    /// Like [`Self::iter_snapshots`], without the hidden members.
    pub fn iter_visible_snapshots(&self) -> impl Iterator<Item = (&Member, &Snapshot)> + Clone {
        self.iter_snapshots().filter(|(member, _)| !member.is_hidden)
    }

    /// Returns the view of the proxy with the id or the name `proxy`.
    pub fn select_member(self, proxy: &str) -> Option<Self> {
        let is_named = |member: &Member| member.record.id == proxy || member.record.name == proxy;
        let mut members = self.members;
        members.retain(|member| is_named(member) && !member.is_hidden);
        // A proxy chooses its own name, so it must not be able to replace another with the same name or id.
        let is_fleet = members.len() > 1;
        (!members.is_empty()).then_some(Self { members, unlisted_count: 0, fleet_error: None, is_fleet, ..self })
    }

    /// Returns a sentence on the proxies that the view lacks, if there are any.
    pub fn describe_missing_proxies(&self) -> Option<String> {
        let missing_count = self.members.iter().filter(|member| member.report.is_err()).count() + self.unlisted_count;
        match self.fleet_error {
            Some(FleetReadError::StoreUnavailable) => {
                Some("Only this proxy is shown, because the fleet store is unavailable.".into())
            }
            Some(FleetReadError::PermissionDenied) => Some(
                "Only this proxy is shown, because its store user may not read the fleet's status. Ask a proxy that is not a sidecar."
                    .into(),
            ),
            None if missing_count == 0 => None,
            None => Some(format!("{} not reporting.", format_count(missing_count, "proxy is", "proxies are"))),
        }
    }

    /// Returns a phrase such as ` on proxy a and 2 others`. It is empty unless the view is a fleet's.
    pub fn describe_location(&self, members: &[&Member]) -> String {
        match (members.iter().find(|member| !member.is_hidden), members.len()) {
            _ if !self.is_fleet => String::new(),
            (_, count) if count == self.members.len() + self.unlisted_count => " on every proxy".into(),
            (None, count) => format!(" on {}", format_count(count, "proxy", "proxies")),
            (Some(first), 1) => format!(" on proxy {}", first.record.name),
            (Some(first), count) => {
                format!(" on proxy {} and {}", first.record.name, format_count(count - 1, "other", "others"))
            }
        }
    }
}
