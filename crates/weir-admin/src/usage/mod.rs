//! `/v1/usage`: stored usage, grouped, filtered and priced.

mod attribution;
pub mod cost;
mod csv;
mod grouping;
mod query;
mod response;
mod series;

#[cfg(test)]
mod tests;

pub use attribution::Attribution;
pub(crate) use attribution::{TenantResolver, TenantScope};
pub use csv::{format_csv, list_numeric_columns};
pub(crate) use grouping::UsageView;
pub use query::{Field, Grouping};
pub(crate) use query::{ResponseFormat, UsageQuery};
pub use response::{SeriesColumn, TimeSeries, UsageBreakdown, UsageReport, UsageRow};
pub(crate) use series::read_series;
