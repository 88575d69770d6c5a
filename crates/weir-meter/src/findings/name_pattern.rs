//! Groups the names that one application generates, such as `producer-1`, `producer-2` and so on.

use crate::long_names::SHORTENED_NAME_MARK;
use crate::subject::{MAX_NAME_BYTES, OVERFLOW_NAME, Subject, UNIDENTIFIED_USER, parse_role_prefix};

/// A user and a client.id as a rule names them: `*` is a wildcard, and `\*` an asterisk.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientPattern {
    pub user: String,
    pub client_id: String,
}

impl ClientPattern {
    /// Matches the client of `subject`, and as few others as possible.
    pub(crate) fn from_subject(subject: Subject) -> Self {
        let Subject::Client { user, client_id, .. } = subject else {
            return Self::from_subject(Subject::from_client("", "", ""));
        };
        let is_role = parse_role_prefix(user) == Some(user);
        Self { user: escape_name(user) + if is_role { "*" } else { "" }, client_id: escape_name(client_id) }
    }

    /// Matches every session of the client's role, and its client.id with other numbers. If `is_new`, a client.id
    /// without digits may end in random letters, unless it has no other part, which would match every client. Returns
    /// `None` if nothing in the names can vary.
    pub(crate) fn from_family(subject: Subject, is_new: bool) -> Option<Self> {
        let Subject::Client { user, client_id, tenant } = subject else { return None };
        if user == UNIDENTIFIED_USER {
            return None;
        }
        let role = parse_role_prefix(user);
        let mut pattern = Self::from_subject(Subject::Client { user: role.unwrap_or(user), client_id, tenant });
        if client_id.contains(|character: char| character.is_ascii_digit()) {
            pattern.client_id = replace_generated_words(&pattern.client_id);
        } else if let stem = pattern.client_id.trim_end_matches(char::is_alphabetic)
            && is_new
            && !stem.is_empty()
        {
            pattern.client_id = append_wildcard(stem.into());
        } else {
            role?;
        }
        Some(pattern)
    }
}

/// A wildcard replaces whatever the meter has truncated or merged, and whatever is not safe to print or to paste.
fn escape_name(name: &str) -> String {
    if name == OVERFLOW_NAME {
        return "*".into();
    }
    let is_shortened = name.len() + char::MAX_LEN_UTF8 > MAX_NAME_BYTES;
    let name = name.rsplit_once(SHORTENED_NAME_MARK).filter(|_| is_shortened).map_or(name, |(prefix, _)| prefix);
    let is_safe =
        |character: char| (character.is_alphanumeric() || matches!(character, ' '..='~')) && character != '\\';
    let escaped = name.chars().fold(String::new(), |text, character| match character {
        '*' => text + "\\*",
        _ if is_safe(character) => text + character.encode_utf8(&mut [0; char::MAX_LEN_UTF8]),
        _ => append_wildcard(text),
    });
    if is_shortened { append_wildcard(escaped) } else { escaped }
}

fn append_wildcard(pattern: String) -> String {
    if ends_with_wildcard(&pattern) { pattern } else { pattern + "*" }
}

fn ends_with_wildcard(pattern: &str) -> bool {
    pattern.ends_with('*') && !pattern.ends_with("\\*")
}

/// Replaces each run of counters, hexadecimal numbers and random words in `pattern` with one wildcard.
fn replace_generated_words(pattern: &str) -> String {
    let (mut result, mut separator) = (String::new(), "");
    for part in pattern.split_inclusive(|character: char| !character.is_alphanumeric()) {
        let word = part.trim_end_matches(|character: char| !character.is_alphanumeric());
        let stem = word.trim_end_matches(|character: char| character.is_ascii_digit());
        let has_digits = |text: &str| text.contains(|character: char| character.is_ascii_digit());
        let is_hexadecimal = !word.is_empty() && word.chars().all(|character| character.is_ascii_hexdigit());
        let continues_run = ends_with_wildcard(&result);
        // A leading word such as `k8s` is a name. One group of a UUID may have no digit.
        let is_random = has_digits(stem) && (!result.is_empty() || word.len() > 4);
        if is_random || (is_hexadecimal && (continues_run || has_digits(word))) {
            result = append_wildcard(if continues_run { result } else { result + separator });
        } else {
            result = result + separator + stem;
            result = if stem == word { result } else { append_wildcard(result) };
        }
        separator = &part[word.len()..];
    }
    result + separator
}

#[cfg(test)]
mod tests {
    use weir_quota::Name;

    use super::*;

    fn is_match(pattern: &str, name: &[u8]) -> bool {
        match Name::from_glob(pattern) {
            Name::Pattern(pattern) => pattern.matches(name),
            exact => exact == Name::Exact(String::from_utf8_lossy(name).into()),
        }
    }

    #[test]
    fn long_names_stay_distinct_and_match_their_pattern() {
        for prefix in ["x".repeat(300), "é".repeat(150)] {
            let names = ["a", "b"].map(|suffix| format!("{prefix}{suffix}"));
            let [first, second] = names.each_ref().map(|name| crate::shorten_name(name.as_bytes()));
            assert!(first != second && first.len() <= MAX_NAME_BYTES && first.contains('…'), "{first} {second}");
            let pattern = weir_quota::Pattern::parse(&escape_name(&first)).unwrap();
            assert!(pattern.matches(names[0].as_bytes()), "{pattern}");
        }
        assert_eq!(crate::shorten_name(&[b'x'; 201]), "x".repeat(189) + "…7f3519fa");
    }

    #[test]
    fn unrelated_new_names_are_no_family() {
        assert_eq!(ClientPattern::from_family(Subject::from_client("alice", "billing", ""), true), None);
    }

    #[test]
    fn family_replaces_generated_words() {
        for (client_id, expected) in [
            ("producer-17", "producer-*"),
            ("consumer-orders-3", "consumer-orders-*"),
            ("worker12", "worker*"),
            ("k8s-job-x7k2p", "k8s-job-*"),
            ("app-0b9e41c2-face-4c1d-9a77-1f2e3d4c5b6a-StreamThread-1-consumer", "app-*-StreamThread-*-consumer"),
            ("0b9e41c2-8d3f-4c1d-9a77-1f2e3d4c5b6a", "*"),
            ("job-qwerty", "job-*"),
            ("a*-1", "a\\*-*"),
        ] {
            let pattern = ClientPattern::from_family(Subject::from_client("alice", client_id, ""), true).unwrap();
            assert_eq!(pattern, ClientPattern { user: "alice".into(), client_id: expected.into() });
        }
        assert_eq!(ClientPattern::from_family(Subject::from_client("alice", "orders-api", ""), false), None);
        let session = Subject::from_client("arn:aws:sts::1:assumed-role/Orders/pod-7", "app", "");
        assert_eq!(ClientPattern::from_family(session, false).unwrap().user, "arn:aws:sts::1:assumed-role/Orders/*");
    }

    #[test]
    fn patterns_match_their_client_and_are_printable() {
        let long_name = "é".repeat(150);
        let names: [&[u8]; _] = [
            b"a\\",
            b"\\*1",
            b"*",
            b"1*",
            b"x\xff\xfe9",
            b"\x1b[2J\n",
            "\u{202e}a".as_bytes(),
            long_name.as_bytes(),
            b"$(id) 'a'",
        ];
        for name in names {
            let client_id = String::from_utf8_lossy(name);
            let subject = Subject::from_client("alice", &client_id, "");
            for pattern in [ClientPattern::from_subject(subject), ClientPattern::from_family(subject, true).unwrap()] {
                assert!(is_match(&pattern.client_id, name), "{pattern:?} does not match {client_id:?}");
                assert!(!pattern.client_id.contains(['\x1b', '\n', '\u{202e}', '\u{fffd}']), "{pattern:?}");
            }
        }
    }
}
