//! Reads a TOML or YAML file. Errors include the file name, line and key.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use serde::de::{DeserializeOwned, IgnoredAny, IntoDeserializer};
use serde::{Deserialize, Deserializer};
use serde_path_to_error::Track;
use serde_saphyr::{MessageFormatter, UserMessageFormatter};
use toml::de::DeTable;

use super::toml_entries::{Excerpt, LIST_KEY, SplitFile};

/// Enough for about 300,000 rules with ARN users.
pub(super) const MAX_FILE_BYTES: u64 = 64 << 20;
/// More than a file of the maximum size has, with the shortest rules.
const MAX_YAML_EVENTS: usize = 16 << 20;
const SYNTAX_CONTEXT_ENTRIES: usize = 2;

/// The non-breaking space and curly quotes, which appear in text pasted from web pages.
const CONFUSABLE_CHARS: [char; 5] = ['\u{a0}', '‘', '’', '“', '”'];

/// The contents of a config file.
pub(super) trait Document: Default + DeserializeOwned {
    /// Adds further entries to the `quota` list. By default they are ignored.
    fn append_quotas<'de, D: Deserializer<'de>>(&mut self, list: D) -> Result<(), D::Error> {
        IgnoredAny::deserialize(list).map(drop)
    }
}

#[derive(Debug, PartialEq)]
struct ParseError {
    line: Option<usize>,
    key: String,
    message: String,
}

pub fn read_text(path: &Path) -> anyhow::Result<String> {
    let name = path.display();
    let mut bytes = Vec::new();
    let read_result = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    ensure!(
        read_result.with_context(|| format!("cannot read {name}"))? as u64 <= MAX_FILE_BYTES,
        "{name} exceeds the size limit of 64 MiB"
    );
    String::from_utf8(bytes).with_context(|| format!("{name} is not UTF-8 text; save it as UTF-8"))
}

/// Reads a secret, without the byte order mark and surrounding whitespace that an editor or `echo` adds.
pub(super) fn read_secret(path: &Path) -> anyhow::Result<String> {
    Ok(read_text(path)?.trim_start_matches('\u{feff}').trim().into())
}

/// Returns the directory against which relative paths in `file` are resolved.
pub(super) fn get_base_dir(file: Option<&Path>) -> &Path {
    file.and_then(Path::parent).unwrap_or(Path::new(""))
}

/// `text` is the content of `path`, whose extension selects the format.
pub(super) fn parse_text<T: Document>(path: &Path, text: &str) -> anyhow::Result<T> {
    let name = path.display();
    let is_yaml = path
        .extension()
        .is_some_and(|extension| ["yaml", "yml"].iter().any(|yaml| extension.eq_ignore_ascii_case(yaml)));
    let parsed = if is_yaml { parse_yaml(text) } else { parse_toml(text, &SplitFile::new(text)) };
    parsed.map_err(|ParseError { line, key, mut message }| {
        let line_text = line.and_then(|line| text.lines().nth(line.checked_sub(1)?));
        if line_text.is_some_and(|line| line.contains(CONFUSABLE_CHARS)) {
            message += " (this line has a non-breaking space or a curly quote; retype it)";
        }
        if line_text.is_some_and(|line| line.trim_start().starts_with("```")) {
            message += " (this line is a Markdown code fence; remove it)";
        }
        let line = line.map(|line| format!(", line {line}")).unwrap_or_default();
        match key.trim_matches(['.', '?']) {
            "" => anyhow!("{name}{line}: {message}"),
            key => anyhow!("{name}{line}: {key}: {message}"),
        }
    })
}

fn parse_toml<T: Document>(text: &str, file: &SplitFile) -> Result<T, ParseError> {
    let convert_error = |excerpt: &Excerpt, error: toml::de::Error, key| {
        let offset = error.span().map(|span| text.floor_char_boundary(excerpt.to_file_offset(span.start)));
        ParseError {
            line: offset.map(|offset| text[..offset].split('\n').count()),
            key,
            message: error.message().into(),
        }
    };
    let deserialize_document = || {
        let (remainder, mut track) = (file.build_remainder(0..0), Track::new());
        let mut document = toml::Deserializer::parse(&remainder.text)
            .and_then(|table| T::deserialize(serde_path_to_error::Deserializer::new(table, &mut track)))
            .map_err(|error| convert_error(&remainder, error, track.path().to_string()))?;
        for (entry, index) in file.iter_entries().zip(1_usize..) {
            let mut track = Track::new();
            let result = DeTable::parse(&entry.text).and_then(|table| {
                table.into_inner().into_iter().try_for_each(|(_, list)| {
                    document.append_quotas(serde_path_to_error::Deserializer::new(list.into_deserializer(), &mut track))
                })
            });
            result.map_err(|error| {
                let key = track.path().to_string().replacen("[0]", &format!("{LIST_KEY}[{index}]"), 1);
                convert_error(&entry, error, key)
            })?;
        }
        Ok(document)
    };
    // A syntax error takes precedence, because it can be the cause of any other. The parser's message depends on the text
    // around the error, so the first invalid entry is parsed again at its position, with the entries after it.
    deserialize_document().map_err(|error| {
        let index = file.iter_entries().position(|entry| DeTable::parse(&entry.text).is_err()).unwrap_or(0);
        let context = file.build_remainder(index..index + SYNTAX_CONTEXT_ENTRIES);
        DeTable::parse(&context.text).err().map_or(error, |error| {
            let error = convert_error(&context, error, String::new());
            ParseError { message: format!("not valid TOML: {}", error.message), ..error }
        })
    })
}

/// A null document, such as a lone `---`, is equal to an empty file.
fn parse_yaml<T: Document>(text: &str) -> Result<T, ParseError> {
    let budget = serde_saphyr::budget! { max_events: MAX_YAML_EVENTS, max_nodes: MAX_YAML_EVENTS };
    let (options, mut track) = (serde_saphyr::options! { with_snippet: false, budget: budget }, Track::new());
    serde_saphyr::with_deserializer_from_str_with_options(text, options, |document| {
        Option::deserialize(serde_path_to_error::Deserializer::new(document, &mut track)).map(Option::unwrap_or_default)
    })
    .map_err(|error| ParseError {
        line: error.location().map(|location| location.line() as usize),
        key: track.path().to_string(),
        message: UserMessageFormatter.format_message(&error).into_owned(),
    })
}

#[cfg(test)]
#[path = "file/tests.rs"] // The fuzz crate includes this module by its path.
mod tests;
