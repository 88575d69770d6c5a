//! Compares the parsing of separate entries with the parsing of the whole document.

use weir_quota::Mode;
use weir_store::FileRule;

use super::*;
use crate::config::ConfigDocument;

const TABLES: &str = r#"window = "2s"
# [[quota]]
[[quota]]
user = 'a'
request_rate = 1
[upstream]
bootstrap = [
  "kafka:9092",
]
  [[ quota ]] # comment
client_id = """
[[quota]]
é"""
request_rate = 2
[["quota"]]
ip = '::1'
max_connections = 3

[[tenant]]
name = 't'
users = ['u']
[[quota]]
user = 'b*'
blocked = true
[[quota]]
user = "d"
request_rate = 4"#;

const INLINE: &str = "mode = 'shadow'
quota = [
  { user = 'a', request_rate = 1 }, # comment, ]
  { user = 'b,]', request_rate = 2 }, { user = 'c',
    request_rate = 3 },
  { user = 'd', request_rate = 4 }
]
window = '2s'
[upstream]
bootstrap = ['a:1', 'b:1']
";

fn load_document(text: &str, file: &SplitFile) -> Result<(String, Vec<FileRule>), ParseError> {
    let document: ConfigDocument = parse_toml(text, file)?;
    let settings = serde_json::to_string(&document).unwrap();
    Ok((settings, document.quota.unwrap_or_default().0.into_rules(Mode::Enforce, "").unwrap()))
}

/// Every accepted file must give the same values, and every error in a value the same line, key and message. After
/// an unclosed bracket, the parser's message depends on the text that follows, so it can differ.
fn assert_same_result(text: &str) {
    let [whole, split] =
        [SplitFile::without_entries(text), SplitFile::new(text)].map(|file| load_document(text, &file));
    match (&whole, &split) {
        (Err(expected), Err(error)) if expected.message.starts_with("not valid TOML") => {
            let is_near = expected.line.zip(error.line).is_some_and(|(first, second)| first.abs_diff(second) <= 2);
            assert!(is_near && error.message.starts_with("not valid TOML"), "{expected:?}, {error:?}: {text}");
        }
        _ => assert_eq!(whole, split, "{text}"),
    }
}

#[test]
fn all_entries_but_first_are_separate() {
    for (text, rule_count) in [(TABLES, 5), (INLINE, 4)] {
        for text in [text.to_owned(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
            let file = SplitFile::new(&text);
            assert_eq!(file.iter_entries().count(), rule_count - 1);
            assert_eq!(load_document(&text, &file).unwrap().1.len(), rule_count);
            assert_same_result(&text);
        }
    }
}

#[test]
fn single_character_edits_give_same_result() {
    for text in [TABLES, INLINE] {
        for (offset, character) in text.char_indices() {
            let (before, after) = (&text[..offset], &text[offset + character.len_utf8()..]);
            assert_same_result(before);
            for replacement in ["", "\n", "[", "]", "{", "}", ",", "'", "\"\"\"", "#", "a"] {
                assert_same_result(&format!("{before}{replacement}{after}"));
            }
        }
    }
}

#[test]
fn conflicting_definitions_give_same_result() {
    let entry = "[[quota]]\nuser = 'e'\nrequest_rate = 1\n";
    for text in [TABLES, INLINE] {
        for suffix in ["[quota]\n", "[quota.user]\n", "[[quota.other]]\n", "quota = [1, 2]\n", entry, &entry.repeat(2)]
        {
            assert_same_result(&format!("{text}\n{suffix}"));
            assert_same_result(&format!("{suffix}\n{text}"));
        }
    }
}

#[test]
fn unclosed_bracket_stays_in_its_entry() {
    let text = TABLES.replace("blocked = true", "blocked = [true");
    assert_eq!(SplitFile::new(&text).iter_entries().count(), 4);
}
