//! Finds the entries of a TOML file's `quota` list, so that each can be parsed separately. The tree of a whole document
//! takes about 25 times the size of its text.

use std::borrow::Cow;
use std::mem::take;
use std::ops::Range;

use toml_parser::Source;
use toml_parser::lexer::TokenKind::{self, *};

pub(super) const LIST_KEY: &str = "quota";

/// A TOML document that consists of ranges of a file.
pub(super) struct Excerpt {
    pub text: String,
    /// The offsets at which each range starts in `text` and in the file.
    range_starts: Vec<(usize, usize)>,
}

/// A file is valid TOML if its remainder and all of its entries are.
pub(super) struct SplitFile<'a> {
    text: &'a str,
    /// The list's first entry is left in the remainder, where the parser detects other definitions of [`LIST_KEY`].
    entries: Vec<Range<usize>>,
    /// Whether the list is `quota = [...]`, in which an entry's range includes the comma after it.
    is_inline: bool,
}

#[derive(PartialEq)]
enum LineKind {
    /// `[[quota]]`. With an unquoted key, it cannot be a part of a value.
    EntryHeader {
        is_quoted: bool,
    },
    /// `[quota.key]` or `[[quota.key]]`.
    SubtableHeader,
    /// `quota = [`.
    InlineList,
    Other,
}

impl<'a> SplitFile<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut file = Self::without_entries(text);
        let (mut depth, mut is_line_start, mut is_in_root_table) = (0_usize, true, true);
        let (mut has_entry_header, mut is_in_inline_list, mut entry_start) = (false, false, None);
        for token in Source::new(text).lex().filter(|token| !matches!(token.kind(), Whitespace | Comment)) {
            let (kind, span) = (token.kind(), token.span());
            let mut begin_entry = |start: Option<usize>, previous_end| {
                file.entries.extend(std::mem::replace(&mut entry_start, start).map(|start| start..previous_end));
            };
            if std::mem::replace(&mut is_line_start, kind == Newline) && (kind == LeftSquareBracket || is_in_root_table)
            {
                let line_kind = classify_line(&text[span.start()..]);
                // An unclosed bracket must not turn the rest of the file into one entry.
                if line_kind == (LineKind::EntryHeader { is_quoted: false }) && !file.is_inline {
                    depth = 0;
                }
                if depth == 0 && kind == LeftSquareBracket {
                    is_in_root_table = false;
                    match line_kind {
                        LineKind::EntryHeader { .. } if !file.is_inline => {
                            begin_entry(has_entry_header.then_some(span.start()), span.start());
                            has_entry_header = true;
                        }
                        LineKind::SubtableHeader => {}
                        _ => begin_entry(None, span.start()),
                    }
                } else if depth == 0 && line_kind == LineKind::InlineList {
                    (file.is_inline, is_in_inline_list) = (true, true);
                }
            }
            match kind {
                LeftSquareBracket | LeftCurlyBracket => depth += 1,
                RightSquareBracket | RightCurlyBracket => {
                    depth = depth.saturating_sub(1);
                    if depth == 0 && take(&mut is_in_inline_list) {
                        begin_entry(None, span.start());
                    }
                }
                Comma if depth == 1 && is_in_inline_list => begin_entry(Some(span.end()), span.end()),
                Eof => begin_entry(None, span.start()),
                _ => {}
            }
        }
        file
    }

    pub fn without_entries(text: &'a str) -> Self {
        Self { text, entries: Vec::new(), is_inline: false }
    }

    /// Returns the file without its entries, except those whose index in [`Self::iter_entries`] is in `retained`.
    pub fn build_remainder(&self, retained: Range<usize>) -> Excerpt {
        let removed = self.entries.iter().enumerate().filter(|(index, _)| !retained.contains(index));
        let starts = [0].into_iter().chain(removed.clone().map(|(_, entry)| entry.end));
        let ends = removed.map(|(_, entry)| entry.start).chain([self.text.len()]);
        let ranges = starts.zip(ends).filter(|(start, end)| start < end || *start == 0);
        self.build_excerpt("", ranges.map(|(start, end)| start..end), "")
    }

    /// Returns a document for each entry but the first. Its only key is [`LIST_KEY`].
    pub fn iter_entries(&self) -> impl Iterator<Item = Excerpt> {
        let (prefix, suffix) = if self.is_inline { (format!("{LIST_KEY}=["), "]") } else { Default::default() };
        self.entries.iter().map(move |entry| self.build_excerpt(&prefix, [entry.clone()], suffix))
    }

    fn build_excerpt(&self, prefix: &str, ranges: impl IntoIterator<Item = Range<usize>>, suffix: &str) -> Excerpt {
        let (mut text, mut range_starts) = (prefix.to_owned(), Vec::new());
        for range in ranges {
            range_starts.push((text.len(), range.start));
            text += &self.text[range];
        }
        Excerpt { text: text + suffix, range_starts }
    }
}

impl Excerpt {
    /// Converts an offset in [`Self::text`] to an offset in the file.
    pub fn to_file_offset(&self, offset: usize) -> usize {
        let index = self.range_starts.partition_point(|(start, _)| *start <= offset).saturating_sub(1);
        self.range_starts.get(index).map_or(0, |(start, file_start)| file_start + offset.saturating_sub(*start))
    }
}

/// `text` starts at the line's first token.
fn classify_line(text: &str) -> LineKind {
    let source = Source::new(text);
    let mut tokens = source.lex().filter(|token| token.kind() != Whitespace).peekable();
    let bracket_count = (0..2).map_while(|_| tokens.next_if(|token| token.kind() == LeftSquareBracket)).count();
    let Some(key_token) = tokens.next() else { return LineKind::Other };
    let mut key = Cow::Borrowed("");
    source.get(key_token).inspect(|raw| raw.decode_key(&mut key, &mut ()));
    let next_kinds: [Option<TokenKind>; 2] = std::array::from_fn(|_| tokens.next().map(|token| token.kind()));
    match (bracket_count, next_kinds) {
        _ if key != LIST_KEY => LineKind::Other,
        (0, [Some(Equals), Some(LeftSquareBracket)]) => LineKind::InlineList,
        (1.., [Some(Dot), _]) => LineKind::SubtableHeader,
        (2, [Some(RightSquareBracket), _]) => LineKind::EntryHeader { is_quoted: key_token.kind() != Atom },
        _ => LineKind::Other,
    }
}
