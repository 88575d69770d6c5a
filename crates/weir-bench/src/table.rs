//! Markdown table output and summary statistics.

use std::time::{Duration, Instant};

use anyhow::Result;

const ROUND_COUNT: usize = 9;

pub fn print_header(columns: impl IntoIterator<Item = impl ToString>) {
    let columns: Vec<_> = columns.into_iter().map(|column| column.to_string()).collect();
    println!("\n| {} |\n{}|", columns.join(" | "), "|---".repeat(columns.len()));
}

pub fn print_row(name: &str, cells: impl IntoIterator<Item = String>) {
    println!("| {name} | {} |", cells.into_iter().collect::<Vec<_>>().join(" | "));
}

pub fn compute_median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    let middle = values.len() / 2;
    *values.select_nth_unstable_by(middle, f64::total_cmp).1
}

/// Formats `values` as `median (min–max)`.
pub fn format_median_range(values: &[f64]) -> String {
    let [min, max] = [f64::min, f64::max].map(|reduce| values.iter().copied().fold(f64::NAN, reduce));
    format!("{:.2} ({min:.2}–{max:.2})", compute_median(values.iter().copied()))
}

/// Formats the median result of [`ROUND_COUNT`] calls of `measure`.
pub fn format_median(mut measure: impl FnMut() -> Result<f64>) -> Result<String> {
    Ok(format_number(compute_median((0..ROUND_COUNT).map(|_| measure()).collect::<Result<Vec<_>>>()?)))
}

/// Returns the elapsed time of `operation` in milliseconds.
pub fn measure_millis(operation: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    operation().map(|()| to_micros(start.elapsed()) / 1000.0)
}

pub fn compute_geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}

/// Formats `value` with three significant digits, or as an integer if it is 100 or more.
pub fn format_number(value: f64) -> String {
    format!("{value:.*}", usize::from(value < 100.0) + usize::from(value < 10.0))
}

pub fn to_micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

pub fn to_mebibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}
