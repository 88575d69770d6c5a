//! `weir top`: prints the current status of a fleet or of one proxy.

mod render;

use std::thread;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use render::render_status;
use weir_admin::status::Status;

use super::AdminClient;
use crate::terminal::{self, write_stdout};

#[derive(Args)]
#[group(id = "top")]
pub struct Options {
    /// Show only entries whose name, topic or throttling limit contains this text
    search: Option<String>,
    /// In a fleet, show only the proxy that is asked
    #[arg(long)]
    local: bool,
    /// In a fleet, show only this proxy
    #[arg(long, value_name = "NAME", conflicts_with = "local")]
    proxy: Option<String>,
    /// Maximum number of entries per list
    #[arg(long, short = 'n', default_value_t = 20)]
    limit: u16,
    /// Refresh every second
    #[arg(long, short)]
    watch: bool,
    /// Print JSON, one line per refresh
    #[arg(long)]
    json: bool,
}

pub fn run_top(
    admin_client: &AdminClient,
    Options { search, local, proxy, limit, watch, json }: Options,
) -> Result<()> {
    const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
    let (search, limit) = (search.unwrap_or_default(), limit.to_string());
    let mut query = vec![("search", &*search), ("limit", &limit)];
    query.extend(local.then_some(("local", "true")).or(proxy.as_deref().map(|name| ("proxy", name))));
    let fetch_output = || -> Result<String> {
        let status: Status = admin_client.get_json("/v1/status", &query)?;
        Ok(if json { terminal::escape_json(&serde_json::to_string(&status)?) } else { render_status(&status) } + "\n")
    };
    let screen_prefix =
        if watch && !json && std::io::IsTerminal::is_terminal(&std::io::stdout()) { CLEAR_SCREEN } else { "" };
    write_stdout(screen_prefix.to_owned() + &fetch_output()?)?;
    if !watch {
        return Ok(());
    }
    // Request errors do not end the loop, so that --watch continues across a proxy restart.
    loop {
        thread::sleep(Duration::from_secs(1));
        match fetch_output() {
            Ok(text) => write_stdout(screen_prefix.to_owned() + &text)?,
            Err(error) => {
                // The last status is cleared, so that it is not read as current.
                write_stdout(screen_prefix)?;
                eprintln!("error: {error:#}");
            }
        }
    }
}
