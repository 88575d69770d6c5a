//! `GET /v1/history`: live changes, forgiveness and changes of the config file.

use std::time::Duration;

use axum::extract::{Query, State};
use jiff::Timestamp;
use serde::Deserialize;
use serde::de::value::StrDeserializer;
use utoipa::IntoParams;
use weir_quota::{ANONYMOUS, Change, Entity, Key, QuotaSubject, Quotas, Scope};
use weir_store::{
    CAPACITY_KEY_PREFIX, ChangeContext, ChangeRecord, FileChange, FileDifference, MEMBER_KEY, Origin, RuleSource,
    RuleStore, SettingId,
};

use super::tenant_view::TenantView;
use super::{is_specific, map_store_error, matches_name, with_rule_store};
use crate::access::Caller;
use crate::api::{HistoryEntry, HistoryKind, LIVE_SOURCE, Quota, RuleEntry};
use crate::{AdminState, ApiError, JsonResult, build_bad_request, build_internal_error};

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct HistoryQuery {
    /// The maximum number of entries. The default is 100
    pub limit: Option<u16>,
    /// `all`, or some of `set,remove,expire,suspend,resume,forgive,file`. Default: all but the last two
    pub kind: Option<String>,
    /// Include only entries whose phrase, author or reason contains this text, ignoring case
    pub search: Option<String>,
    /// With `client_id` and `topic`: include only entries that match these literal names, or the client's tenant
    pub user: Option<String>,
    pub client_id: Option<String>,
    pub topic: Option<String>,
    /// Include only entries that apply to this tenant or its members
    pub tenant: Option<String>,
}

/// List changes, newest first
#[utoipa::path(get, path = "/v1/history", operation_id = "history", params(HistoryQuery), responses(
    (status = OK, body = Vec<HistoryEntry>),
))]
pub(crate) async fn get_history(
    State(admin): AdminState,
    caller: Caller,
    Query(query): Query<HistoryQuery>,
) -> JsonResult<Vec<HistoryEntry>> {
    with_rule_store(admin, move |rule_store| read_entries(rule_store, &query, caller.tenant.as_deref())).await
}

pub(super) fn read_entries(
    rule_store: &RuleStore,
    query: &HistoryQuery,
    token_tenant: Option<&str>,
) -> Result<Vec<HistoryEntry>, ApiError> {
    let (quotas, limit, kinds) =
        (rule_store.quotas(), query.limit.unwrap_or(100).into(), parse_kinds(query.kind.as_deref())?);
    let [token_view, query_view] =
        [token_tenant, query.tenant.as_deref()].map(|tenant| TenantView::new(quotas, tenant));
    let search = query.search.as_deref().unwrap_or_default().trim().to_lowercase();
    // Otherwise a tenant's token could find out which other tenant a name belongs to.
    let is_query_allowed = token_tenant.zip(query.tenant.as_deref()).is_none_or(|(own, other)| own == other);
    let is_selected =
        |entity: &Entity| is_query_allowed && query_view.is_visible(entity) && query.matches_entity(entity, quotas);
    let restrict_entry = |entity: &Entity, history: HistoryEntry| {
        let entry = token_view.restrict_entry(entity, history.entry).filter(|entry| entry.contains_text(&search))?;
        Some(HistoryEntry { entry, ..history })
    };

    let select_record = |record: ChangeRecord| {
        let entity = record.change.entity.clone();
        let entry = (kinds.contains(&get_kind(&record)) && is_selected(&entity)).then(|| build_live_entry(record))?;
        restrict_entry(&entity, entry)
    };
    let live_limit = if kinds == [HistoryKind::File] { 0 } else { limit };
    let mut entries = rule_store
        .read_history(live_limit, |record| Some((record.changed_at.as_millisecond(), select_record(record)?)))
        .map_err(map_store_error)?;
    if kinds.contains(&HistoryKind::File) {
        let select_change = |change: FileChange| {
            let (time, history) = (change.at_ms, build_file_entry(change, rule_store.file_name())?);
            let Quota { key, .. } = &history.entry.quota;
            // The totals of a reload and the capacity describe all tenants.
            let is_hidden = token_view.is_restricted() && (key.is_empty() || key.starts_with(CAPACITY_KEY_PREFIX));
            let entity = history.entry.quota.to_entity().ok().filter(|entity| !is_hidden && is_selected(entity))?;
            Some((time, restrict_entry(&entity, history)?))
        };
        let changes = rule_store.file_history().read_changes().map_err(build_internal_error)?;
        // Live changes keep the order in which they were applied, which their times may not follow.
        let mut file_entries = changes.into_iter().filter_map(select_change).take(limit).peekable();
        for live_entry in std::mem::take(&mut entries) {
            entries.extend(std::iter::from_fn(|| file_entries.next_if(|(time, _)| *time > live_entry.0)));
            entries.push(live_entry);
        }
        entries.extend(file_entries);
    }
    Ok(entries.into_iter().take(limit).map(|(_, entry)| entry).collect())
}

impl HistoryQuery {
    /// A rule must match each given name. If it has specific names, one of them must be among those that are given.
    fn matches_entity(&self, entity: &Entity, quotas: &Quotas) -> bool {
        let has_client = self.user.is_some() || self.client_id.is_some();
        if !has_client && self.topic.is_none() {
            return true;
        } else if let Some(tenant) = entity.tenant.as_deref() {
            let (user, client_id) =
                (self.user.as_deref().unwrap_or(ANONYMOUS), self.client_id.as_deref().unwrap_or_default());
            return has_client
                && quotas.find_tenant(QuotaSubject::Client { user, client_id: client_id.as_bytes() }).as_deref()
                    == Some(tenant);
        }
        let pairs = [(&entity.user, &self.user), (&entity.client_id, &self.client_id), (&entity.topic, &self.topic)];
        if pairs.iter().any(|(name, _)| is_specific(name)) {
            let mut given = pairs
                .iter()
                .filter_map(|(name, text)| Some((*name, text.as_deref().filter(|_| is_specific(name))?)))
                .peekable();
            return given.peek().is_some() && given.all(|(name, text)| matches_name(name, text));
        }
        *entity == Entity::default()
            || (!entity.is_ip() && if entity.is_topic() { self.topic.is_some() } else { has_client })
    }
}

fn parse_kinds(text: Option<&str>) -> Result<Vec<HistoryKind>, ApiError> {
    use HistoryKind::*;
    let parse_kind =
        |name: &str| HistoryKind::deserialize(StrDeserializer::<serde::de::value::Error>::new(name.trim()));
    match text {
        None => Ok(vec![Set, Remove, Expire, Suspend, Resume]),
        Some("all") => Ok(vec![Set, Remove, Expire, Suspend, Resume, Forgive, File]),
        Some(text) => text
            .split(',')
            .map(parse_kind)
            .collect::<Result<_, _>>()
            .map_err(|error| build_bad_request(format!("kind: {error}"))),
    }
}

fn get_kind(record: &ChangeRecord) -> HistoryKind {
    match (record.change.key, record.change.value) {
        _ if record.is_expiry() => HistoryKind::Expire,
        (Key::Debt, _) => HistoryKind::Forgive,
        (Key::Suspended, Some(1.0)) => HistoryKind::Suspend,
        (Key::Suspended, _) => HistoryKind::Resume,
        (_, Some(_)) => HistoryKind::Set,
        (_, None) => HistoryKind::Remove,
    }
}

fn build_live_entry(record: ChangeRecord) -> HistoryEntry {
    let kind = get_kind(&record);
    let ChangeRecord { mut change, expires_at, changed_at, author, context, .. } = record;
    let ChangeContext { previous, scope, window_seconds, .. } = context.map_or_default(|context| *context);
    change.scope = scope.and_then(|scope| scope.parse().ok()).or(change.scope);
    change.window = change.window.or(window_seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()));
    let (text, previous_text) = (describe_with_scope(&change), previous.map(|value| change.key.format_value(value)));
    let entry = RuleEntry::new(change, RuleSource::Live { author, changed_at, expires_at }, true, LIVE_SOURCE);
    HistoryEntry { entry: RuleEntry { text, ..entry }, kind, previous, previous_text }
}

fn build_file_entry(FileChange { at_ms, difference }: FileChange, file_name: &str) -> Option<HistoryEntry> {
    let at = Some(format!("{:.0}", Timestamp::from_millisecond(at_ms).ok()?));
    let (id, previous, current, included_file) = match difference {
        FileDifference::Setting { id, previous, current, included_file } => (id, previous, current, included_file),
        FileDifference::Summary { added_count, changed_count, removed_count, listed_count } => {
            let text = format!(
                "{added_count} settings added, {changed_count} changed and {removed_count} removed; only {listed_count} are listed"
            );
            let entry = RuleEntry { text, source: file_name.into(), at, in_force: true, ..RuleEntry::default() };
            return Some(HistoryEntry { entry, kind: HistoryKind::File, previous: None, previous_text: None });
        }
    };
    let file_name = included_file.as_deref().unwrap_or(file_name);
    let build_entry = |value| RuleEntry {
        at: at.clone(),
        ..RuleEntry::from_setting(SettingId::clone(&id), value, &Origin::default(), file_name)
    };
    let [previous, current] = [previous, current].map(|value| value.map(|value| build_entry(Some(value))));
    let (text, previous_text) = match (&previous, &current) {
        (None, current) => (format!("added {}", describe_setting(current.as_ref()?)?), None),
        (Some(previous), None) => (format!("removed {}", describe_setting(previous)?), None),
        (Some(previous), Some(current)) => {
            (format!("changed to {}", describe_setting(current)?), describe_previous(&previous.quota, &current.quota))
        }
    };
    let (entry, previous) = (
        RuleEntry { text, ..current.unwrap_or_else(|| build_entry(None)) },
        previous.and_then(|entry| entry.quota.value),
    );
    Some(HistoryEntry { entry, kind: HistoryKind::File, previous, previous_text })
}

/// Describes a rule, a member, a capacity or the window. Returns `None` if `entry` is none of them.
pub fn describe_setting(entry: &RuleEntry) -> Option<String> {
    let RuleEntry { quota, shadow, .. } = entry;
    Some(match Change::try_from(entry) {
        Ok(change) => describe_with_scope(&change),
        Err(_) if quota.key == MEMBER_KEY => {
            format!(
                "{} as a member of tenant {:?}",
                Entity { tenant: None, ..quota.to_entity().ok()? },
                quota.tenant.as_ref()?
            )
        }
        Err(_) => format!("{}{} of {}", if *shadow { "shadow " } else { "" }, quota.key, format_setting_value(quota)?),
    })
}

/// Includes the scope and the window only if they have changed.
fn describe_previous(previous: &Quota, current: &Quota) -> Option<String> {
    let scope = previous
        .scope
        .as_ref()
        .filter(|_| previous.scope != current.scope)
        .map_or_default(|scope| format!(" with scope {scope}"));
    let window = match previous.window_seconds {
        _ if previous.window_seconds == current.window_seconds => String::new(),
        Some(seconds) => format!(" with a window of {seconds}s"),
        None => " with the top-level window".into(),
    };
    Some(format!("{}{scope}{window}", format_setting_value(previous)?))
}

/// The only setting whose key is not a quota key is the top-level window.
fn format_setting_value(Quota { key, value, .. }: &Quota) -> Option<String> {
    let key = key.trim_start_matches(CAPACITY_KEY_PREFIX).parse::<Key>();
    value.map(|value| key.map_or_else(|_| format!("{value}s"), |key| key.format_value(value)))
}

/// A rule's own phrase names only the cluster scope.
fn describe_with_scope(change: &Change) -> String {
    let has_scope = change.value.is_some() && change.key.is_rate() && !change.entity.is_ip();
    let suffix = if has_scope && change.scope == Some(Scope::Broker) { ", per broker" } else { "" };
    crate::api::describe_change(change) + suffix
}
