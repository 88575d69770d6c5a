//! Compares the parsing of a TOML file's separate entries with the `toml` crate's parsing of the whole file.

use std::path::Path;

use serde::{Deserialize, Deserializer};
use toml::{Table, Value};

use crate::file::{Document, parse_text};

#[derive(Default, Deserialize)]
#[serde(transparent)]
struct UntypedDocument(Table);

impl Document for UntypedDocument {
    fn append_quotas<'de, D: Deserializer<'de>>(&mut self, list: D) -> Result<(), D::Error> {
        let entries = self.0.get_mut("quota").and_then(Value::as_array_mut).expect("the remainder has the list");
        entries.extend(Vec::<Value>::deserialize(list)?);
        Ok(())
    }
}

/// `text` is tried alone and between the entries of both forms of the list, which a fuzzer would be slow to find.
pub fn compare_toml_parsers(text: &str) {
    for text in [text, &format!("[[quota]]\n[[quota]]\n{text}\n[[quota]]"), &format!("quota = [{{}}, {text}, {{}}]")] {
        let split = parse_text(Path::new("weir.toml"), text).ok().map(|UntypedDocument(table)| table);
        // As text, because NaN does not equal itself.
        assert_eq!(format!("{split:?}"), format!("{:?}", toml::from_str::<Table>(text).ok()), "{text:?}");
    }
}
