//! Glob patterns, in which `*` matches any sequence of characters.

use std::fmt;
use std::sync::Arc;

use memchr::memmem;

/// The literal parts before, between and after the wildcards. There are at least two. The `Box` makes the pointer thin.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Pattern(Arc<Box<[Box<str>]>>);

impl Pattern {
    /// Returns `None` if `text` has no wildcard. `\*` is a literal asterisk.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts: Vec<String> = Vec::new();
        let mut is_escaped = false;
        for segment in text.split('*') {
            match &mut parts[..] {
                [.., last] if is_escaped => {
                    last.pop();
                    last.extend(["*", segment]);
                }
                // Consecutive wildcards are equivalent to one.
                [_, .., last] if last.is_empty() => *last = segment.into(),
                _ => parts.push(segment.into()),
            }
            is_escaped = segment.ends_with('\\');
        }
        (parts.len() > 1).then(|| Self(Arc::new(parts.iter().map(|part| part.as_str().into()).collect())))
    }

    pub fn prefix(&self) -> &str {
        &self.0[0]
    }

    pub fn count_literal_chars(&self) -> usize {
        self.0.iter().map(|part| part.chars().count()).sum()
    }

    pub fn matches(&self, name: &[u8]) -> bool {
        let [first, inner_parts @ .., last] = &**self.0 else { return false };
        let middle = name.strip_prefix(first.as_bytes()).and_then(|rest| rest.strip_suffix(last.as_bytes()));
        let find_end =
            |rest: &'_ [u8], part: &str| memmem::find(rest, part.as_bytes()).map(|offset| offset + part.len());
        middle.is_some_and(|middle| {
            inner_parts.iter().try_fold(0, |offset, part| Some(offset + find_end(&middle[offset..], part)?)).is_some()
        })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0.iter().map(|part| part.replace('*', "\\*")).collect::<Vec<_>>().join("*"))
    }
}
