//! `weir usage`: prints stored usage as a table, CSV or JSON.

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use jiff::Timestamp;
use serde_json::{Map, Value, json};
use weir_admin::usage::cost::Prices;
use weir_admin::usage::{Field, Grouping, UsageReport, UsageRow, format_csv, list_numeric_columns};

use super::cost::PriceArgs;
use super::{AdminClient, period};
use crate::terminal::{self, escape_control_chars, format_bytes, format_table, write_stdout};

#[derive(Args)]
#[group(id = "usage")]
pub struct Options {
    /// Field to group by: user, client-id, tenant or topic. Two of the first three, such as tenant,user, give subtotals
    #[arg(long, value_name = "FIELD[,FIELD]", default_value = "user")]
    by: Grouping,
    /// Start of the period: a duration before now, such as 24h or 30d, or a date or time (UTC unless it has an offset)
    #[arg(long, value_name = "WHEN", default_value = "24h", value_parser = period::parse_timestamp)]
    since: Timestamp,
    /// End of the period, in the same format as --since [default: now]
    #[arg(long, value_name = "WHEN", value_parser = period::parse_timestamp)]
    until: Option<Timestamp>,
    /// Output format
    #[arg(long, default_value = "table")]
    format: OutputFormat,
    /// Include only traffic that no rule covers
    #[arg(long)]
    uncovered: bool,
    /// Include only this tenant; `<none>` selects the clients of no tenant
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// Include only this user; an assumed-role ARN that ends in /* selects all sessions of the role
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Include only this client.id
    #[arg(long, value_name = "NAME")]
    client_id: Option<String>,
    /// Tenant to which usage is attributed [default: backfill]
    #[arg(long, value_name = "MODE")]
    attribution: Option<Attribution>,
    #[command(flatten)]
    prices: PriceArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Attribution {
    /// The client's tenant at the time; if it had none, its tenant today
    Backfill,
    /// The client's tenant at the time, which reproduces a past bill
    Recorded,
    /// The client's tenant today
    Current,
}

#[derive(Clone, Copy, ValueEnum)]
enum OutputFormat {
    /// Aligned columns with human-readable sizes
    Table,
    /// Comma-separated values with a header row
    Csv,
    /// One JSON document
    Json,
}

pub fn run_usage(admin_client: &AdminClient, options: Options) -> Result<()> {
    let usage = fetch_usage(admin_client, &options)?;
    let (UsageReport { report, breakdown }, by) = (&usage, options.by);
    period::warn_of_unreadable_pages(report);
    let has_costs = options.prices.to_prices() != Prices::default();
    match options.format {
        OutputFormat::Table => write_stdout(format_usage_table(by, &usage, has_costs) + "\n")?,
        OutputFormat::Csv => write_stdout(format_csv(by, &report.rows, has_costs)?)?,
        OutputFormat::Json => {
            let build_json_row = |row: &UsageRow| -> Map<_, _> {
                let names = by.iter().map(Field::name).zip([&row.name].into_iter().chain(&row.subgroup));
                let numbers = list_numeric_columns(row, has_costs).map(|(key, number)| (key.into(), number.into()));
                numbers.chain(names.map(|(key, name)| (key.into(), Value::from(&**name)))).collect()
            };
            let rows: Vec<_> = report.rows.iter().map(build_json_row).collect();
            let mut document = json!({ "from": report.from, "until": report.until, "rows": rows });
            if !breakdown.notes.is_empty() {
                document["notes"] = json!(breakdown.notes);
            }
            write_stdout(terminal::to_pretty_json(&document)? + "\n")?
        }
    }
    breakdown.notes.iter().for_each(|note| eprintln!("note: {}", escape_control_chars(note)));
    Ok(())
}

fn fetch_usage(admin_client: &AdminClient, options: &Options) -> Result<UsageReport> {
    let Options { by, since, until, uncovered, tenant, user, client_id, attribution, .. } = options;
    let prices = options.prices.to_prices();
    let base_query = [
        ("by", Some(by.to_string())),
        ("until", until.map(|timestamp| timestamp.to_string())),
        ("uncovered", Some(uncovered.to_string())),
    ];
    let filters = [("tenant", tenant), ("user", user), ("client_id", client_id)].map(|(key, name)| (key, name.clone()));
    let mode = attribution.unwrap_or(Attribution::Backfill).to_possible_value().map(|mode| mode.get_name().into());
    let price_query = prices.to_parameters().map(|(key, amount)| (key, amount.map(|amount| amount.to_string())));
    let query = [&base_query[..], &filters, &price_query, &[("attribution", mode)]].concat();
    match period::fetch_document(admin_client, "/v1/usage", *since, &query) {
        // A proxy of an earlier release accepts only `base_query`, with one field in `by`.
        Err(error) if error.to_string().starts_with("Failed to deserialize query string") => {
            ensure!(
                by.second.is_none()
                    && filters.iter().all(|(_, name)| name.is_none())
                    && matches!(attribution, None | Some(Attribution::Recorded)),
                "this proxy is too old for filters, two-level grouping and --attribution; upgrade it"
            );
            let mut usage: UsageReport = period::fetch_document(admin_client, "/v1/usage", *since, &base_query)?;
            prices.assign_costs(&mut usage.report.rows)?;
            usage.breakdown.notes.extend(usage.report.describe_rounding());
            Ok(usage)
        }
        result => result,
    }
}

/// With two levels, each subtotal is followed by its rows, whose first column is blank.
fn format_usage_table(by: Grouping, UsageReport { report, breakdown }: &UsageReport, has_costs: bool) -> String {
    let (Some(from), Some(until), [_, ..]) = (&report.from, &report.until, &report.rows[..]) else {
        return "No matching traffic in this period.".into();
    };
    let format_row = |row: &UsageRow| {
        let format_name = |name: &str| if name.is_empty() { "<none>".into() } else { name.to_owned() };
        let names = match &row.subgroup {
            Some(subgroup) => [String::new(), format_name(subgroup)],
            None => [format_name(&row.name), "(subtotal)".into()],
        };
        let [produced, fetched] = [row.produce_bytes, row.fetch_bytes].map(|count| format_bytes(count as f64));
        let counts = [produced, fetched, row.requests.to_string(), format!("{:.1} s", row.throttled_seconds)];
        let costs =
            row.share.zip(row.cost).map(|(share, cost)| [format!("{:.1}%", 100.0 * share), format!("{cost:.2}")]);
        names.into_iter().take(by.iter().count()).chain(counts).chain(costs.into_iter().flatten()).collect()
    };
    let mut subtotals = breakdown.subtotals.iter();
    let groups = report.rows.chunk_by(|left, right| left.name == right.name);
    let rows = groups.flat_map(|rows| subtotals.next().into_iter().chain(rows)).map(format_row);
    let name_headings: Vec<_> = by.iter().map(|field| field.name().to_uppercase()).collect();
    let numeric_headings = [" PRODUCED", " FETCHED", " REQUESTS", " THROTTLED", " SHARE", " COST"];
    let numeric_headings = numeric_headings.into_iter().take(if has_costs { 6 } else { 4 });
    let headings: Vec<_> = name_headings.iter().map(String::as_str).chain(numeric_headings).collect();
    format!("From {from} until {until}\n\n{}", format_table(&headings, rows))
}
