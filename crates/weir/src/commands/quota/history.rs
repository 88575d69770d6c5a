//! `weir quota history`.

use anyhow::Result;
use clap::Args;
use weir_admin::api::HistoryEntry;

use crate::commands::{AdminClient, describe_entry_with_notes};
use crate::terminal;

#[derive(Args)]
pub struct HistoryArgs {
    /// Maximum number of changes to list
    #[arg(long, default_value_t = 100)]
    limit: u16,
    /// List only these kinds, separated by commas: set, remove, expire, suspend, resume, forgive, file
    #[arg(long, value_name = "KINDS", default_value = "all")]
    kind: String,
    /// List only changes whose text, author or reason contains this text
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// List only changes that apply to this user
    #[arg(long)]
    user: Option<String>,
    /// List only changes that apply to this client.id
    #[arg(long)]
    client_id: Option<String>,
    /// List only changes that apply to this topic
    #[arg(long)]
    topic: Option<String>,
    /// List only changes that apply to this tenant or its members
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// Print the changes as JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn list_history(admin_client: &AdminClient, args: HistoryArgs) -> Result<Vec<String>> {
    let HistoryArgs { limit, kind, search, user, client_id, topic, tenant, json } = args;
    // One more entry shows whether the list is cut.
    let parameters = [
        ("limit", Some(limit.saturating_add(1).to_string())),
        ("kind", Some(kind)),
        ("search", search),
        ("user", user),
        ("client_id", client_id),
        ("topic", topic),
        ("tenant", tenant),
    ];
    let query: Vec<_> = parameters.iter().filter_map(|(name, value)| Some((*name, value.as_deref()?))).collect();
    let mut entries: Vec<HistoryEntry> = admin_client.get_json("/v1/history", &query)?;
    if entries.len() > limit.into() {
        entries.truncate(limit.into());
        eprintln!("note: only the latest {limit} changes are listed; raise --limit for older ones");
    }
    if json {
        return Ok(vec![terminal::to_pretty_json(&entries)?]);
    }
    let describe_history_entry = |HistoryEntry { entry, previous_text, .. }: &HistoryEntry| {
        describe_entry_with_notes(entry, previous_text.iter().map(|previous| format!("was {previous}")).collect())
    };
    entries.iter().map(describe_history_entry).collect()
}
