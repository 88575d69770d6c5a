//! The response of `/v1/usage`.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use weir_meter::UsageTotals;

use crate::reports::Report;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct UsageReport {
    #[serde(flatten)]
    pub report: Report<UsageRow>,
    #[serde(flatten)]
    pub breakdown: UsageBreakdown,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct UsageBreakdown {
    /// With two levels, the sum of each `name` in `rows`, in the same order. It includes omitted rows.
    pub subtotals: Vec<UsageRow>,
    /// The sum of all usage that matches the filters, including omitted rows.
    pub total: UsageRow,
    /// The number of rows beyond `limit`. They are those with the fewest bytes.
    pub omitted_rows: usize,
    /// The part of `total` that `attribution` moved from the tenant that it was recorded under.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reattributed: Option<UsageRow>,
    /// Sentences to show with the report.
    pub notes: Vec<String>,
    /// Present if `points` is set and any usage matches.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub series: Option<TimeSeries>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Usage)]
pub struct UsageRow {
    /// The value of the first field in `by`. It is empty for clients of no tenant.
    pub name: String,
    /// The value of the second field in `by`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub subgroup: Option<String>,
    pub produce_bytes: u64,
    pub fetch_bytes: u64,
    pub requests: u64,
    pub throttled_seconds: f64,
    /// The fraction of the cost of all usage, including usage that filters exclude. Present with a price or a bill.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub share: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cost: Option<f64>,
}

/// The usage in `total`, over time.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct TimeSeries {
    /// At least the resolution at which the oldest usage in the report is stored.
    pub step_seconds: i64,
    /// The start of each step, in Unix seconds. The first and the last step may be incomplete.
    pub starts: Vec<i64>,
    /// The `top` values of the first field in `by`, in descending order of bytes.
    pub groups: Vec<SeriesColumn>,
    /// The sum of all other groups, if there are any. Its name is empty.
    pub rest: Option<SeriesColumn>,
}

/// Each list has one sum for each step.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SeriesColumn {
    pub name: String,
    pub produce_bytes: Vec<u64>,
    pub fetch_bytes: Vec<u64>,
    pub requests: Vec<u64>,
    pub throttled_seconds: Vec<f64>,
}

impl UsageRow {
    pub(super) fn from_totals(totals: &UsageTotals) -> Self {
        let UsageTotals { produce_bytes, fetch_bytes, requests, .. } = *totals;
        Self {
            produce_bytes,
            fetch_bytes,
            requests,
            throttled_seconds: to_throttled_seconds(totals),
            ..Self::default()
        }
    }
}

impl SeriesColumn {
    pub(super) fn from_steps(name: &str, steps: &[UsageTotals]) -> Self {
        Self {
            name: name.into(),
            produce_bytes: steps.iter().map(|totals| totals.produce_bytes).collect(),
            fetch_bytes: steps.iter().map(|totals| totals.fetch_bytes).collect(),
            requests: steps.iter().map(|totals| totals.requests).collect(),
            throttled_seconds: steps.iter().map(to_throttled_seconds).collect(),
        }
    }
}

fn to_throttled_seconds(totals: &UsageTotals) -> f64 {
    (totals.throttled_micros / 1000) as f64 / 1000.0
}
