//! `weir quota`: lists and changes a running proxy's quotas through the admin API.

mod args;
mod diff;
mod history;
mod submit;

use std::io::{BufWriter, Write, stdout};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
pub use args::QuotaCommand;
use args::{KeyName, KeyValue, SubmitArgs};
pub use diff::DifferencesFound;
use jiff::{SignedDuration, Timestamp};
use submit::{Submission, send_forgiveness};
use weir_admin::api::{LIVE_SOURCE, RuleEntry, RuleListResponse, describe_change};
use weir_admin::window::{build_window_changes, set_window};
use weir_quota::{Change, Entity, Key};

use super::{AdminClient, describe_entry, export, import, period};
use crate::terminal;

pub fn run_quota(admin_client: &AdminClient, command: QuotaCommand) -> Result<()> {
    let build_suspension = |value| [Change::new(Entity::default(), Key::Suspended, value)];
    match command {
        QuotaCommand::List { json, unused } => {
            let entries =
                unused.map_or_else(|| list_entries(admin_client), |since| list_unused_rules(admin_client, since))?;
            if json {
                print_lines([terminal::to_pretty_json(&entries)?])
            } else {
                print_lines(entries.iter().map(describe_entry).collect::<Result<Vec<_>>>()?)
            }
        }
        QuotaCommand::Set { target, values, scope, expiry, submit } => {
            let entity = target.to_entity()?;
            let (mut changes, mut window) = (Vec::new(), None);
            for key_value in values.into_iter().flatten() {
                match key_value {
                    KeyValue::Quota(key, value) => changes.push(Change::new(entity.clone(), key, Some(value))),
                    KeyValue::Window(value) => window = Some(value),
                }
            }
            if let Some(window) = window
                && !set_window(&mut changes, &entity, window)
            {
                changes.extend(build_window_changes(
                    &list_entries(admin_client)?,
                    &entity,
                    window,
                    expiry.duration.is_some(),
                )?);
            }
            changes.iter_mut().for_each(|change| change.scope = scope.or(change.scope));
            let summary = submit.dry_run.then(|| format_dry_run(changes.len(), "set"));
            apply_changes(admin_client, &changes, expiry.duration, submit, summary)
        }
        QuotaCommand::Remove { target, keys, submit } => {
            let removals = build_removals(&list_entries(admin_client)?, target.to_entity()?, keys)?;
            if submit.dry_run {
                return apply_changes(
                    admin_client,
                    &removals,
                    None,
                    submit,
                    Some(format_dry_run(removals.len(), "removed")),
                );
            }
            let mut submission = Submission::send_changes(admin_client, &removals, None, submit)?;
            let remaining_entries = list_entries(admin_client)?;
            let describe_removal = |removal: &Change| {
                let has_same_key = |entry: &&RuleEntry| {
                    entry.quota.key == removal.key.name() && entry.quota.to_entity().as_ref() == Ok(&removal.entity)
                };
                match remaining_entries.iter().filter(|entry| entry.in_force).find(has_same_key) {
                    Some(entry) => Ok(format!("now {}", describe_entry(entry)?)),
                    None => Ok(describe_change(removal)),
                }
            };
            print_lines(
                removals
                    .iter()
                    .map(describe_removal)
                    .chain(submission.notice.take().map(Ok))
                    .collect::<Result<Vec<_>>>()?,
            )?;
            submission.print_warnings(admin_client);
            Ok(())
        }
        QuotaCommand::Import { file, upstream, window, skip_invalid, submit } => {
            let import = import::Import::read_source(file.as_deref(), admin_client.to_config_source(upstream))?;
            import.report_omissions(skip_invalid)?;
            let changes =
                Vec::from_iter(import.into_changes().map(|change| Change { window: Some(window.0), ..change }));
            eprintln!("The broker continues to enforce its own quotas until you delete them there.");
            let summary =
                if submit.dry_run { format_dry_run(changes.len(), "set") } else { format!("{} set", changes.len()) };
            apply_changes(admin_client, &changes, None, submit, Some(summary))
        }
        QuotaCommand::Diff { json } => diff::run_diff(admin_client, json),
        QuotaCommand::Export => print_lines([export::format_config(&admin_client.get_json("/v1/quotas", &[])?)?]),
        QuotaCommand::Forgive { client, reason } => {
            let (rules, notice) = send_forgiveness(admin_client, client.into(), reason)?;
            let summary = rules.is_empty().then(|| "No budget was in debt on this proxy.".into());
            print_lines(
                rules.iter().map(|rule| format!("forgave the debt under the {rule}")).chain(summary).chain(notice),
            )
        }
        QuotaCommand::Suspend { expiry, reason } => apply_changes(
            admin_client,
            &build_suspension(Some(1.0)),
            expiry.duration,
            SubmitArgs { reason, dry_run: false },
            None,
        ),
        QuotaCommand::Resume { reason } => {
            let submission = Submission::send_changes(
                admin_client,
                &build_suspension(None),
                None,
                SubmitArgs { reason, dry_run: false },
            )?;
            print_lines(["Quotas are enforced.".into()].into_iter().chain(submission.notice))
        }
        QuotaCommand::History(args) => print_lines(history::list_history(admin_client, args)?),
    }
}

fn print_lines(lines: impl IntoIterator<Item = String>) -> Result<()> {
    let mut output = BufWriter::new(stdout().lock());
    lines.into_iter().try_for_each(|line| writeln!(output, "{line}"))?;
    Ok(output.flush()?)
}

fn format_dry_run(change_count: usize, participle: &str) -> String {
    format!("{change_count} would be {participle}; nothing was changed")
}

/// Returns the rules, followed by the values of tenants.
fn list_entries(admin_client: &AdminClient) -> Result<Vec<RuleEntry>> {
    let RuleListResponse { mut quotas, tenant_quotas, .. } = admin_client.get_json("/v1/quotas", &[])?;
    quotas.extend(tenant_quotas);
    Ok(quotas)
}

fn list_unused_rules(admin_client: &AdminClient, since: Timestamp) -> Result<Vec<RuleEntry>> {
    let report = period::fetch_report(admin_client, "/v1/unused", since, &[])?;
    let known_since = report.known_since.context("cannot determine unused rules: no usage has been recorded")?;
    if known_since.parse::<Timestamp>()? > since {
        eprintln!("warning: usage has been recorded only since {known_since}");
    }
    if report.has_unnamed {
        eprintln!("warning: some traffic was aggregated as <other>, and may have matched one of these rules");
    }
    Ok(report.rows)
}

/// Sends `changes`, and prints them, `summary` and then their warnings.
fn apply_changes(
    admin_client: &AdminClient,
    changes: &[Change],
    ttl: Option<SignedDuration>,
    args: SubmitArgs,
    summary: Option<String>,
) -> Result<()> {
    let mut submission = Submission::send_changes(admin_client, changes, ttl, args)?;
    let duration_suffix = ttl.map_or_default(|duration| format!(", for {duration:#}"));
    print_lines(
        changes
            .iter()
            .map(|change| describe_change(change) + &duration_suffix)
            .chain(submission.notice.take())
            .chain(summary),
    )?;
    if changes.iter().any(|change| change.key != Key::Suspended) {
        submission.print_warnings(admin_client);
    }
    Ok(())
}

/// Builds the changes that remove `keys` from `entity`, or all its live keys if `keys` is empty.
/// Unlike Kafka, fails if no quota matches, because on the command line that usually means a mistyped name.
fn build_removals(entries: &[RuleEntry], entity: Entity, mut keys: Vec<KeyName>) -> Result<Vec<Change>> {
    let mut removals = Vec::new();
    if keys.contains(&KeyName::Window) {
        keys.retain(|key| *key != KeyName::Window);
        removals = build_window_changes(entries, &entity, Duration::ZERO, false)?;
        removals.retain(|change| !keys.contains(&KeyName::Quota(change.key)));
        if keys.is_empty() {
            return Ok(removals);
        }
    }
    let find_matches = |is_live_only: bool| -> Vec<_> {
        let is_live = |entry: &RuleEntry| entry.source == LIVE_SOURCE && (entry.in_force || entry.conflict.is_some());
        let entries = entries.iter().filter(|entry| !is_live_only || is_live(entry));
        let changes = entries.filter_map(|entry| Change::try_from(&entry.quota).ok());
        changes
            .filter(|change| change.entity == entity && (keys.is_empty() || keys.contains(&KeyName::Quota(change.key))))
            .collect()
    };
    let mut matches = find_matches(keys.is_empty());
    if matches.is_empty() {
        // Include config file rules, so that the proxy rejects the removal with an error that names the file.
        matches = find_matches(false);
    }
    ensure!(!matches.is_empty(), "there is no such quota for {entity}; see weir quota list");
    removals.extend(matches.into_iter().map(|change| Change::new(change.entity, change.key, None)));
    removals.dedup();
    Ok(removals)
}
