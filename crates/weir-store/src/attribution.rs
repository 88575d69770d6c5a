//! Who made a change, and why.

use std::sync::Arc;

/// Ends the author. An author cannot contain it, so a claimed name cannot pass the token's name off as a reason.
const REASON_SEPARATOR: &str = "; reason: ";

/// Stored as one text in a record's `by` field, so that earlier releases keep the reason when they copy the record.
#[derive(Debug, Clone, PartialEq)]
pub struct Attribution(Arc<str>);

impl Attribution {
    pub fn new(author: &str, reason: Option<&str>) -> Self {
        let author = author.replace(REASON_SEPARATOR.trim_end(), ", reason:");
        Self(
            reason.map_or_else(|| author.as_str().into(), |reason| [&author, REASON_SEPARATOR, reason].concat().into()),
        )
    }

    pub fn get_author(&self) -> &str {
        self.0.split_once(REASON_SEPARATOR).map_or(&self.0, |(author, _)| author)
    }

    pub fn get_reason(&self) -> Option<&str> {
        self.0.split_once(REASON_SEPARATOR).map(|(_, reason)| reason)
    }

    /// The stored form.
    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

/// Takes the stored form.
impl From<&str> for Attribution {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn separator_in_author_or_reason_does_not_move_the_boundary() {
        let attribution = Attribution::new("eve; reason: x by the ci token; reason:", Some("a; reason: b"));
        assert_eq!(attribution.get_author(), "eve, reason: x by the ci token, reason:");
        assert_eq!(attribution.get_reason(), Some("a; reason: b"));
        assert_eq!(Attribution::new("eve; reason: x", None).get_reason(), None);
    }
}
