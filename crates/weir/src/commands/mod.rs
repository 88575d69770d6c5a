//! Commands that query a running proxy or its upstream cluster, and their shared arguments.

mod admin_client;
mod cost;
mod differences;
pub mod doctor;
pub mod explain;
mod export;
pub mod fleet;
mod import;
mod period;
pub mod quota;
pub mod suggest;
mod tls_connector;
pub mod token;
pub mod top;
pub mod usage;

pub use admin_client::AdminClient;
use anyhow::Result;
use clap::Args;
use weir_admin::api::{ClientSelector, LIVE_SOURCE, RuleEntry, describe_change};
use weir_quota::{Change, Entity, Key, ValidationError};

use crate::terminal::escape_control_chars;

#[derive(Args)]
pub struct EntityArgs {
    /// User principal, such as alice or an assumed-role ARN
    #[arg(long)]
    user: Option<String>,
    /// Kafka client.id
    #[arg(long)]
    client_id: Option<String>,
    /// Client IP address
    #[arg(long, conflicts_with_all = ["user", "client_id"])]
    ip: Option<String>,
    /// Topic name
    #[arg(long)]
    topic: Option<String>,
}

impl EntityArgs {
    /// Parses the names with the config file's syntax, including `<default>` and `*` patterns.
    fn to_entity(&self) -> Result<Entity, ValidationError> {
        Entity::from_config_strings([&self.user, &self.client_id, &self.ip, &self.topic].map(Option::as_deref))
    }
}

impl From<EntityArgs> for ClientSelector {
    fn from(EntityArgs { user, client_id, ip, topic }: EntityArgs) -> Self {
        Self { user, client_id, ip, topic }
    }
}

fn describe_entry(entry: &RuleEntry) -> Result<String> {
    describe_entry_with_notes(entry, Vec::new())
}

/// Formats `entry` as one line. Names are quoted and escaped, so that they cannot spoof other output.
fn describe_entry_with_notes(entry: &RuleEntry, mut notes: Vec<String>) -> Result<String> {
    notes.push(escape_control_chars(&entry.source));
    notes.extend(entry.entry.clone());
    let author = entry.by.as_ref().map_or_default(|author| format!(" by {}", author.escape_debug()));
    let verb = if entry.source == LIVE_SOURCE && entry.quota.key != Key::Debt.name() { "set " } else { "" };
    notes.extend(entry.at.as_ref().map(|timestamp| format!("{verb}at {timestamp}{author}")));
    notes.extend(entry.reason.as_ref().map(|reason| format!("reason {reason:?}")));
    notes.extend(entry.expires_at.as_ref().map(|timestamp| format!("until {timestamp}")));
    notes.extend(entry.schedule.as_ref().map(|schedule| format!("during {schedule}")));
    notes.extend(entry.local.then(|| "local to this proxy".into()));
    if let Some(conflict) = &entry.conflict {
        notes.push(format!("not applied: {conflict}"));
    } else if !entry.in_force {
        notes.push(if entry.schedule.is_some() { "inactive" } else { "overridden" }.into());
    }
    // An earlier release sends no `text`.
    let text = if entry.text.is_empty() { &describe_change(&Change::try_from(entry)?) } else { &entry.text };
    Ok(format!("{text} ({})", notes.join(", ")).replace("\\'", "'"))
}
