//! Usage rows as CSV that is safe to open in a spreadsheet.

use serde_json::Number;

use super::{Field, Grouping, UsageRow};
use crate::escape::escape_control_chars;

/// `has_costs` adds the columns `share` and `cost`, so that the header does not depend on the rows.
pub fn format_csv(grouping: Grouping, rows: &[UsageRow], has_costs: bool) -> csv::Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let default_row = UsageRow::default();
    let headings = list_numeric_columns(&default_row, has_costs).map(|(heading, _)| heading);
    writer.write_record(grouping.iter().map(Field::name).chain(headings))?;
    for row in rows {
        let names = [&row.name].into_iter().chain(&row.subgroup).map(|name| escape_formula(name));
        // The `Display` of `f64`, because JSON formats small floats with an exponent.
        let numbers = list_numeric_columns(row, has_costs).map(|(_, number)| match number.as_u64() {
            Some(integer) => integer.to_string(),
            None => number.as_f64().unwrap_or_default().to_string(),
        });
        writer.write_record(names.chain(numbers))?;
    }
    writer.into_inner().map_err(|error| error.into_error().into())
}

/// Yields the heading and the value of each column after the names.
pub fn list_numeric_columns(row: &UsageRow, has_costs: bool) -> impl Iterator<Item = (&'static str, Number)> {
    let to_number = |value: Option<f64>| value.and_then(Number::from_f64).unwrap_or(0.into());
    let columns = [
        ("produce_bytes", row.produce_bytes.into()),
        ("fetch_bytes", row.fetch_bytes.into()),
        ("requests", row.requests.into()),
        ("throttled_seconds", to_number(Some(row.throttled_seconds))),
        ("share", to_number(row.share)),
        ("cost", to_number(row.cost)),
    ];
    columns.into_iter().take(if has_costs { 6 } else { 4 })
}

/// Prevents CSV injection by prefixing an apostrophe to a cell that a spreadsheet would evaluate as a formula.
/// Some spreadsheets split cells at semicolons, so each semicolon-separated part of `name` is escaped.
fn escape_formula(name: &str) -> String {
    let is_significant = |character: &char| !character.is_whitespace() && *character != '"';
    let escape_cell = |cell: &str| match cell.chars().find(is_significant) {
        Some('=' | '+' | '-' | '@' | '＝' | '＋' | '－' | '＠') => format!("'{cell}"),
        _ => cell.into(),
    };
    escape_control_chars(name).split(';').map(escape_cell).collect::<Vec<_>>().join(";")
}

#[cfg(test)]
mod tests {
    #[test]
    fn csv_escapes_formula_prefixes() {
        for (name, expected) in
            [("=1+1", "'=1+1"), (" @x", "' @x"), ("a;-2", "a;'-2"), ("\t=1", "\\u0009=1"), ("a-b=c", "a-b=c")]
        {
            assert_eq!(super::escape_formula(name), expected);
        }
    }
}
