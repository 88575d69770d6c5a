//! `weir token`: creates, lists and revokes the named tokens of the admin port.

use std::env;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Subcommand};
use jiff::SignedDuration;
use weir_admin::access::Role;
use weir_admin::token_routes::{CreateTokenRequest, CreatedToken, RevokeTokenRequest, TokenEntry};
use weir_store::TokenState;

use super::{AdminClient, period};
use crate::terminal::{format_table, to_pretty_json, write_stdout};

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Create a token and print it. It cannot be shown again
    Create {
        /// The name that the history shows, such as alice or deploy-bot
        #[arg(long)]
        name: String,
        /// A viewer reads, an operator also changes quotas, and an admin also manages tokens
        #[arg(long, value_parser = PossibleValuesParser::new(["viewer", "operator", "admin"]).try_map(|name| name.parse::<Role>()))]
        role: Role,
        /// Restrict the token to this tenant. It then changes no quota, whatever its role
        #[arg(long, value_name = "NAME")]
        tenant: Option<String>,
        /// Expire after this time, such as 12h or 90d [default: never]
        #[arg(long = "for", value_name = "TIME", value_parser = period::parse_duration)]
        ttl: Option<SignedDuration>,
    },
    /// List the active tokens
    List {
        /// Also list expired and revoked tokens
        #[arg(long)]
        all: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Revoke a token on every proxy of the fleet
    #[command(group = ArgGroup::new("token").required(true))]
    Revoke {
        /// The token's name
        #[arg(group = "token", value_name = "NAME")]
        positional_name: Option<String>,
        /// The same as NAME
        #[arg(long, group = "token")]
        name: Option<String>,
        /// The token's tenant, if several tokens have this name
        #[arg(long, value_name = "NAME")]
        tenant: Option<String>,
    },
}

pub fn run_token(admin_client: &AdminClient, command: TokenCommand) -> Result<()> {
    let by = env::var("USER").ok();
    match command {
        TokenCommand::Create { name, role, tenant, ttl } => {
            let request = CreateTokenRequest { name, role, tenant, for_seconds: ttl.map(|ttl| ttl.as_secs_f64()), by };
            let (CreatedToken { token, tenant, expires_at }, _) = admin_client.post_json("/v1/tokens", &request)?;
            let scope =
                tenant.map_or_default(|tenant| format!(" It sees only tenant {tenant:?}, and changes no quota."));
            let expiry = expires_at.map_or("never expires".into(), |time| format!("expires at {time}"));
            // Only the token goes to standard output, so that a script can capture it.
            eprintln!("Created the {role} token {:?}, which {expiry}.{scope} It cannot be shown again.", request.name);
            write_stdout(token + "\n")
        }
        TokenCommand::List { all, json } => {
            let mut entries: Vec<TokenEntry> = admin_client.get_json("/v1/tokens", &[])?;
            entries.retain(|entry| all || entry.state == TokenState::Active.to_string());
            write_stdout(if json { to_pretty_json(&entries)? } else { format_entries(entries) } + "\n")
        }
        TokenCommand::Revoke { positional_name, name, tenant } => {
            let request = RevokeTokenRequest { name: positional_name.or(name).unwrap_or_default(), tenant, by };
            let (active_count, notice): (usize, _) = admin_client.post_json("/v1/tokens/revoke", &request)?;
            notice.inspect(|notice| eprintln!("warning: {notice}"));
            let outcome = if active_count > 0 { "is revoked" } else { "was already revoked or expired" };
            write_stdout(format!("The token {:?} {outcome}.\n", request.name))
        }
    }
}

fn format_entries(entries: Vec<TokenEntry>) -> String {
    if entries.is_empty() {
        return "There are no such tokens. Add one with weir token create.".into();
    }
    let rows = entries.into_iter().map(|entry| {
        let revocation = entry.revoked_at.zip(entry.revoked_by).map(|(at, by)| format!("revoked at {at} by {by}"));
        vec![
            entry.name,
            entry.role.to_string(),
            entry.tenant.unwrap_or_default(),
            entry.expires_at.unwrap_or("never".into()),
            format!("{} by {}", entry.created_at, entry.created_by),
            revocation.unwrap_or(entry.state),
        ]
    });
    format_table(&["NAME", "ROLE", "TENANT", "EXPIRES", "CREATED", "STATE"], rows)
}
