//! Reads JSON Lines files while another process appends to them.

use std::fs;
use std::path::Path;

use serde::de::DeserializeOwned;

/// Parses every line, ignoring an incomplete last line.
pub(crate) fn read_records<T: DeserializeOwned>(file: &Path) -> Vec<T> {
    let text = fs::read_to_string(file).expect("failed to read the JSON Lines file");
    let complete_lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    complete_lines.map(|line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}"))).collect()
}
