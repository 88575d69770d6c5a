//! Requests reports over a time period.

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
pub use weir_admin::period::{parse_duration, parse_timestamp};
use weir_admin::reports::Report;

use super::AdminClient;

/// Requests the report at `path`, and warns if it omits unreadable pages. Parameters that are `None` are not sent.
pub(super) fn fetch_report<T: DeserializeOwned>(
    admin_client: &AdminClient,
    path: &str,
    since: Timestamp,
    extra_params: &[(&str, Option<String>)],
) -> Result<Report<T>> {
    let report: Report<T> = fetch_document(admin_client, path, since, extra_params)?;
    warn_of_unreadable_pages(&report);
    Ok(report)
}

pub(super) fn fetch_document<T: DeserializeOwned>(
    admin_client: &AdminClient,
    path: &str,
    since: Timestamp,
    extra_params: &[(&str, Option<String>)],
) -> Result<T> {
    ensure!(since <= Timestamp::now(), "start time {since} is in the future");
    let since = since.to_string();
    let extra_params = extra_params.iter().filter_map(|(name, value)| Some((*name, value.as_deref()?)));
    admin_client.get_json(path, &extra_params.chain([("since", &*since)]).collect::<Vec<_>>())
}

pub(super) fn warn_of_unreadable_pages<T>(report: &Report<T>) {
    if let count @ 1.. = report.unreadable_pages {
        eprintln!("warning: skipped {count} usage pages that are corrupt or were written by a newer version of weir");
    }
}
