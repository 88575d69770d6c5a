//! `weir suggest`: generates quota config from observed rates or from workload parameters.

use anyhow::{Result, ensure};
use clap::Args;
use jiff::Timestamp;
use weir_admin::api::{Quota, RuleListResponse};
use weir_admin::reports::Report;
use weir_admin::suggestions::{Omission, OmissionReason, Suggestion, round_up_rate};
use weir_meter::SLOT_SECONDS;
use weir_quota::{Change, Entity, Key, Scope, TENANT_KEYS};

use super::{AdminClient, period};
use crate::terminal::{format_bytes, to_pretty_json, write_stdout};

/// Approximate encoded size of a record in a batch, excluding its key and value.
const RECORD_OVERHEAD_BYTES: f64 = 12.0;

#[derive(Args)]
#[group(id = "suggest")]
pub struct Options {
    /// Start of the period: a duration before now, such as 24h or 30d, or a date
    #[arg(long, value_name = "WHEN", default_value = "7d", value_parser = period::parse_timestamp)]
    since: Timestamp,
    /// Factor by which the peak rate is multiplied to give each limit
    #[arg(long, value_name = "FACTOR", default_value_t = 1.5, value_parser = parse_positive_number)]
    headroom: f64,
    /// Percentile of observed byte rates to use as the peak rate; 100 is the maximum
    #[arg(long, default_value_t = 99.9)]
    percentile: f64,
    #[command(flatten)]
    workload: Option<Workload>,
}

#[derive(Args)]
#[command(next_help_heading = "Workload (instead of observed rates)")]
#[group(requires_all = ["record_size", "records_per_second"])]
struct Workload {
    /// Record size after compression, such as 2KiB
    #[arg(long, required = false, value_name = "SIZE", value_parser = |text: &str| Key::ProducerByteRate.parse_value(text))]
    record_size: f64,
    /// Peak record rate
    #[arg(long, required = false, value_name = "RATE", value_parser = parse_positive_number)]
    records_per_second: f64,
    /// Number of this client's consumer groups that read each record [default: 1]
    #[arg(long, value_name = "COUNT")]
    readers: Option<u16>,
    /// User (principal) to which the quota applies
    #[arg(long)]
    user: Option<String>,
    /// client.id to which the quota applies; `<default>` if --user is also omitted
    #[arg(long)]
    client_id: Option<String>,
}

pub fn run_suggest(
    admin_client: &AdminClient,
    Options { since, headroom, percentile, workload }: Options,
) -> Result<()> {
    if let Some(workload) = workload {
        return write_stdout(suggest_from_workload(&workload, headroom)?);
    }
    let query = [("percentile", Some(percentile.to_string())), ("headroom", Some(headroom.to_string()))];
    let Report::<Suggestion> { from, until, rows, omissions, .. } =
        period::fetch_report(admin_client, "/v1/suggestions", since, &query)?;
    ensure!(
        !rows.is_empty() || !omissions.is_empty(),
        "no traffic is recorded in this period; pass --record-size and --records-per-second"
    );
    let (from, until) = (from.unwrap_or_default(), until.unwrap_or_default());
    // A tenant's token gets no addresses.
    let upstream = match &admin_client.get_json::<RuleListResponse>("/v1/quotas", &[])?.upstream[..] {
        [] => String::new(),
        addresses => format!("\n[upstream]\nbootstrap = {}\n", serde_json::to_string(addresses)?),
    };
    let header = format!(
        "# Based on the traffic between {from} and {until}, in intervals of {SLOT_SECONDS} s.\n\
         # Each byte rate is {headroom} times the p{percentile} rate of the intervals with traffic, rounded up.\n\
         # Its window admits twice the bytes of the busiest interval at once.\n\
         # Each other rate is {headroom} times one that admits every observed burst within its window.\n\n\
         # Shadow mode only reports throttling. Keep this line above every table, or remove it to enforce.\n\
         mode = \"shadow\"\n{upstream}"
    );
    let entries = format_quota_entries(rows.into_iter().map(annotate_suggestion))?;
    write_stdout(header + &entries + &format_omissions(&omissions)?)
}

fn annotate_suggestion(Suggestion { quota, peak, slots, slots_over, is_thin }: Suggestion) -> (Quota, String) {
    let mut comment = if quota.key.parse().is_ok_and(Key::counts_bytes) {
        let (peak, exceeded_percent) = (format_bytes(peak as f64), 100.0 * slots_over as f64 / slots.max(1) as f64);
        format!("peak {peak}/s; would have been exceeded in {slots_over} of {slots} intervals ({exceeded_percent:.1}%)")
    } else {
        format!("peak {peak}/s; {slots_over} of {slots} intervals would have used the window")
    };
    if is_thin {
        comment += &format!("; thin evidence: only {} s of traffic", slots * SLOT_SECONDS as u64);
    }
    (quota, comment)
}

/// Formats one comment for each client and reason.
fn format_omissions(omissions: &[Omission]) -> Result<String> {
    let has_same_cause = |first: &Omission, second: &Omission| {
        let [first, second] = [first, second].map(|Omission { quota, reason, slots, affected_slots }| {
            (&quota.user, &quota.client_id, reason, slots, affected_slots)
        });
        first == second
    };
    let mut text = String::new();
    for group in omissions.chunk_by(has_same_cause) {
        let Omission { quota: Quota { user, client_id, .. }, reason, slots, affected_slots } = &group[0];
        let (field, name) = if user.is_some() { ("user", user) } else { ("client_id", client_id) };
        let keys = Vec::from_iter(group.iter().map(|omission| &*omission.quota.key)).join(", ");
        let (cause, advice) = match reason {
            OmissionReason::Throttled => ("was throttled", "so its peak is unknown. Put its limits in shadow mode"),
            OmissionReason::Finding => ("had a finding", "which a limit must not allow. Fix it as `weir top` shows"),
        };
        text += &format!(
            "\n# Not suggested for {field} {}: {keys}.\n\
             # It {cause} in {affected_slots} of {slots} intervals, {advice}, then use --since.\n",
            to_pretty_json(name)?
        );
    }
    Ok(text)
}

fn suggest_from_workload(
    Workload { record_size, records_per_second, readers, user, client_id }: &Workload,
    headroom: f64,
) -> Result<String> {
    let client_id = client_id.as_deref().or(user.is_none().then_some("<default>"));
    let entity = Entity::from_config_strings([user.as_deref(), client_id, None, None])?;
    entity.validate_names()?;
    let directions = TENANT_KEYS.into_iter().zip([1, readers.unwrap_or(1)]).filter(|(_, multiplier)| *multiplier > 0);
    let quotas = directions.map(|(key, multiplier)| {
        let rate = (record_size + RECORD_OVERHEAD_BYTES) * records_per_second * f64::from(multiplier) * headroom;
        let readers = if multiplier > 1 { format!(" x {multiplier} readers") } else { String::new() };
        let change =
            Change { scope: Some(Scope::Cluster), ..Change::new(entity.clone(), key, Some(round_up_rate(rate))) };
        let formula =
            format!("({record_size} + {RECORD_OVERHEAD_BYTES}) bytes x {records_per_second}/s{readers} x {headroom}");
        (change.into(), formula)
    });
    Ok(format!("# Add this to a config file.\n{}", format_quota_entries(quotas)?))
}

/// Formats `[[quota]]` tables. Each quota's comment is not escaped, so it must not contain client-controlled text.
fn format_quota_entries(quotas: impl Iterator<Item = (Quota, String)>) -> Result<String> {
    let (mut text, mut last_heading) = (String::new(), String::new());
    for (Quota { user, client_id, scope, window_seconds, key, value, .. }, comment) in quotas {
        let mut heading = "\n[[quota]]\n".to_owned();
        let window = window_seconds.map(|seconds| format!("{seconds}s"));
        for (field, name) in [("user", user), ("client_id", client_id), ("scope", scope), ("window", window)] {
            let Some(name) = name else { continue };
            heading += &format!("{field} = {}\n", to_pretty_json(&name)?);
        }
        if heading != last_heading {
            text += &heading;
        }
        let (key, value) = (key.parse::<Key>()?, value.unwrap_or_default());
        let quote = if key.counts_bytes() { "\"" } else { "" };
        text += &format!("{} = {quote}{}{quote}  # {comment}\n", key.name(), key.format_value(value));
        last_heading = heading;
    }
    Ok(text)
}

fn parse_positive_number(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number > 0.0)
        .ok_or("expected a positive number, such as 1.5")
}
