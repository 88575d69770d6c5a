//! Terminal output. Client-supplied text is escaped before it is printed.

use std::io::{self, Write};

use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;
pub use weir_admin::escape::{escape_control_chars, escape_json};

/// Serializes `value` with unprintable characters escaped. A serialized string is also a valid TOML string.
pub fn to_pretty_json(value: &impl Serialize) -> serde_json::Result<String> {
    serde_json::to_string_pretty(value).map(|text| escape_json(&text))
}

/// Formats `rows` with escaped cells. A header with a leading space marks a right-aligned numeric column.
pub fn format_table(headers: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(headers.iter().map(|header| header.trim()));
    table.add_rows(rows.map(|row| row.iter().map(|cell| escape_control_chars(cell)).collect::<Vec<_>>()));
    for (column, header) in table.column_iter_mut().zip(headers) {
        column.set_padding((0, 2));
        column.set_cell_alignment(if header.starts_with(' ') { CellAlignment::Right } else { CellAlignment::Left });
    }
    table.trim_fmt()
}

pub fn format_bytes(byte_count: f64) -> String {
    bytesize::ByteSize(byte_count as u64).to_string()
}

pub fn write_stdout(text: impl AsRef<[u8]>) -> anyhow::Result<()> {
    Ok(io::stdout().write_all(text.as_ref())?)
}
