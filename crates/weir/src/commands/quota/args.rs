//! The subcommands and arguments of `weir quota`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use jiff::{SignedDuration, Timestamp};
use weir_admin::window::WINDOW_KEY;
use weir_quota::{Entity, Key, Scope, ValidationError};

use super::history::HistoryArgs;
use crate::commands::{EntityArgs, period};
use crate::config::Window;

#[derive(Subcommand)]
pub enum QuotaCommand {
    /// List every rule and its source
    List {
        /// Print the rules as JSON
        #[arg(long)]
        json: bool,
        /// List only rules that matched no traffic in this period, such as 90d
        #[arg(long, value_name = "TIME", value_parser = period::parse_timestamp)]
        unused: Option<Timestamp>,
    },
    /// Set live quotas, which override the config file's values for the same entity and key
    Set {
        #[command(flatten)]
        target: TargetArgs,
        /// Quota keys and values, such as producer_byte_rate=10MiB/s, window=10s, request_rate=500 or exempt=true
        #[arg(value_name = "KEY=VALUE", required = true, value_parser = parse_key_values)]
        values: Vec<KeyValues>,
        /// Scope of the rate: broker or cluster [default: the scope of the config file's rule, or broker]
        #[arg(long)]
        scope: Option<Scope>,
        #[command(flatten)]
        expiry: ExpiryArgs,
        #[command(flatten)]
        submit: SubmitArgs,
    },
    /// Remove live quotas. If a key has a temporary value (set with --for), only that value is removed
    #[command(visible_alias = "unset")]
    Remove {
        #[command(flatten)]
        target: TargetArgs,
        /// Quota keys to remove [default: all of the entity's live keys]
        #[arg(value_name = "KEY", value_parser = parse_key)]
        keys: Vec<KeyName>,
        #[command(flatten)]
        submit: SubmitArgs,
    },
    /// Import Kafka's broker quotas as live quotas
    Import {
        /// Output of kafka-configs.sh or rpk, Strimzi KafkaUser YAML, or Terraform state [default: query the cluster]
        file: Option<PathBuf>,
        /// Bootstrap brokers to query [default: upstream.bootstrap in --config]
        #[arg(long, short, value_name = "HOST:PORT", conflicts_with = "file")]
        upstream: Vec<String>,
        /// Burst window of the imported quotas: the brokers' quota.window.num times quota.window.size.seconds
        #[arg(long, value_name = "TIME", default_value = "11s")]
        window: Window,
        /// Import the valid quotas even if others are invalid
        #[arg(long)]
        skip_invalid: bool,
        #[command(flatten)]
        submit: SubmitArgs,
    },
    /// Compare the --config file with what is in force. Exits with 0 if equal, 1 if different and 2 on an error
    Diff {
        /// Print the differences as JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the permanent quotas as a config file
    Export,
    /// Clear the debt of every budget that a client uses, on every proxy of the fleet
    Forgive {
        #[command(flatten)]
        client: EntityArgs,
        #[command(flatten)]
        reason: ReasonArgs,
    },
    /// Suspend enforcement of all quotas. Metering continues
    Suspend {
        #[command(flatten)]
        expiry: ExpiryArgs,
        #[command(flatten)]
        reason: ReasonArgs,
    },
    /// Resume quota enforcement
    Resume {
        #[command(flatten)]
        reason: ReasonArgs,
    },
    /// List live changes, forgiveness and changes of the config file, newest first
    History(HistoryArgs),
}

/// The `KEY=VALUE` pairs in one command-line argument.
type KeyValues = Vec<KeyValue>;

#[derive(Clone, Copy)]
pub enum KeyValue {
    Quota(Key, f64),
    Window(Duration),
}

#[derive(Clone, Copy, PartialEq)]
pub enum KeyName {
    Quota(Key),
    Window,
}

#[derive(Args)]
pub struct ExpiryArgs {
    /// Undo the change after this duration, such as 90m, 2h or 1d
    #[arg(long = "for", value_name = "TIME", value_parser = period::parse_duration)]
    pub duration: Option<SignedDuration>,
}

#[derive(Args)]
pub struct TargetArgs {
    #[command(flatten)]
    entity: EntityArgs,
    /// A tenant of the config file. Its keys are its byte rates, producer_guarantee, consumer_guarantee and weight
    #[arg(long, value_name = "NAME", conflicts_with_all = ["user", "client_id", "ip", "topic"])]
    tenant: Option<String>,
}

#[derive(Args)]
pub struct ReasonArgs {
    /// Why the change is made, for the history. At most 200 characters
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<String>,
}

#[derive(Args)]
pub struct SubmitArgs {
    #[command(flatten)]
    pub reason: ReasonArgs,
    /// Validate the changes, and print them and their warnings, without applying them
    #[arg(long)]
    pub dry_run: bool,
}

impl TargetArgs {
    pub fn to_entity(&self) -> Result<Entity, ValidationError> {
        self.tenant.as_deref().map_or_else(|| self.entity.to_entity(), |name| Ok(Entity::from_tenant(name)))
    }
}

/// Parses comma-separated pairs, as `kafka-configs.sh` does. A comma that is not followed by `KEY=` is part of the
/// value, as in `1,024`.
fn parse_key_values(text: &str) -> Result<KeyValues, String> {
    let is_list = text.split(',').all(|part| part.contains('='));
    if is_list { text.split(',').map(parse_key_value).collect() } else { Ok(vec![parse_key_value(text)?]) }
}

fn parse_key_value(text: &str) -> Result<KeyValue, String> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE, such as producer_byte_rate=10MiB/s")?;
    Ok(match parse_key(key.trim()).map_err(|error| error.to_string())? {
        KeyName::Quota(key) => KeyValue::Quota(key, key.parse_value(value)?),
        KeyName::Window => KeyValue::Window(value.trim().parse::<Window>()?.0),
    })
}

fn parse_key(text: &str) -> Result<KeyName, ValidationError> {
    if text == WINDOW_KEY { Ok(KeyName::Window) } else { text.parse().map(KeyName::Quota) }
}
