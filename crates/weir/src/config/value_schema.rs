//! JSON schema constraints for scalar settings, so that Helm and editors reject a malformed value without running weir.
//!
//! A schema must accept every value that the parser accepts. It may accept more, since a pattern cannot express a range
//! with units. Patterns use the syntax that ECMAScript and Go have in common.

use std::ops::RangeInclusive;

use schemars::{Schema, json_schema};
use weir_auth::{CacheArn, PasswordMechanism};
use weir_overload::OverloadMode;
use weir_proxy::HostPattern;
use weir_quota::{Key, Mode, Name, Scope};
use weir_store::Schedule;

use super::addresses::{BrokerAddress, Host, ListenAddress, Network, PortRange, TrustedNetwork};
use super::size::{ByteRate, RequestSize};
use super::text::CommaSeparated;
use super::values::{Mechanism, RoleArn, Window};

/// The schema of a type that is deserialized through `Text`.
pub(super) trait ValueSchema {
    fn build_schema() -> Schema {
        json_schema!({ "type": ["string", "number"] })
    }
}

/// Go's `\s` is ASCII only, and text that is copied from a document may have no-break or thin spaces.
const SPACES: &str = "[\\s\u{a0}\u{2000}-\u{200a}\u{202f}\u{3000}]*";
const EXPONENT: &str = "[Ee][+-]?[0-9]+";
/// Has a nonzero digit. Byte counts may contain underscores.
const POSITIVE_DECIMAL: &str = r"([0_]*[1-9][0-9_]*(\.[0-9_]*)?|[0_]*\.[0_]*[1-9][0-9_]*)";
const PORT: &str = r"\+?0*[1-9][0-9]{0,4}";
const NETWORK: &str = "[0-9A-Fa-f:.]+(/[0-9]+)?";

/// Returns the schema of strings that match `pattern`, between optional spaces.
fn build_string_schema(pattern: &str) -> Schema {
    json_schema!({ "type": "string", "pattern": format!("^{SPACES}({pattern}){SPACES}$") })
}

/// Returns the schema of strings that match `pattern`, and of any value of `number_type`.
pub(super) fn build_scalar_schema(number_type: &str, pattern: &str) -> Schema {
    let mut schema = build_string_schema(pattern);
    schema.insert("type".into(), ["string", number_type].into());
    schema
}

/// Like [`build_scalar_schema`], for the numbers in `range`.
fn build_number_schema(number_type: &str, range: RangeInclusive<f64>, pattern: &str) -> Schema {
    let mut schema = build_scalar_schema(number_type, pattern);
    schema.insert("minimum".into(), (*range.start()).into());
    schema.insert("maximum".into(), (*range.end()).into());
    schema
}

pub(super) fn build_integer_schema(range: RangeInclusive<f64>) -> Schema {
    build_number_schema("integer", range, r"\+?[0-9]+")
}

pub(super) fn build_decimal_schema(range: RangeInclusive<f64>) -> Schema {
    build_number_schema("number", range, &format!(r"\+?{POSITIVE_DECIMAL}({EXPONENT})?"))
}

/// The range of a count is checked with the quota's entity, so this rejects only what no entity accepts.
pub(super) fn build_quota_value_schema(key: Key) -> Schema {
    if key.counts_bytes() {
        return ByteRate::build_schema();
    }
    let unit = if key == Key::RequestPercentage { "%" } else { "/s" };
    let pattern = format!(r"\+?{POSITIVE_DECIMAL}({EXPONENT})?({SPACES}{unit})?");
    let mut schema = build_scalar_schema(if key.is_rate() { "number" } else { "integer" }, &pattern);
    schema.insert("exclusiveMinimum".into(), 0.into());
    schema
}

/// Without a unit, the number must be whole. With one, the unit must end in a capital B.
fn build_byte_count_pattern() -> String {
    let (number, bytes) = (format!("{POSITIVE_DECIMAL}({EXPONENT})?"), build_keyword_pattern(["bytes"]));
    let whole_number = format!(r"[0_]*[1-9][0-9_]*(\.[0_]*)?|{POSITIVE_DECIMAL}{EXPONENT}");
    format!(r"\+?({number}{SPACES}([KMGTPEkmgtpe][Ii]?)?B|({whole_number})({SPACES}{bytes})?)")
}

/// Matches any of `keywords` in any case. ECMAScript has no inline flag for that.
fn build_keyword_pattern<'a>(keywords: impl IntoIterator<Item = &'a str>) -> String {
    let match_any_case = |ch: char| match ch.is_ascii_alphabetic() {
        true => format!("[{}{}]", ch.to_ascii_uppercase(), ch.to_ascii_lowercase()),
        false => ch.into(),
    };
    let alternatives: Vec<String> =
        keywords.into_iter().map(|word| word.chars().map(match_any_case).collect()).collect();
    format!("({})", alternatives.join("|"))
}

/// Returns the schema of a `CommaSeparated` list whose items match `item`.
fn build_list_schema(item: &str) -> Schema {
    let mut schema = build_string_schema(&format!("({item})?({SPACES},{SPACES}({item})?)*"));
    let item_schema = schema.clone();
    schema.insert("items".into(), item_schema.into());
    schema.insert("type".into(), ["array", "string"].into());
    schema
}

impl ValueSchema for CommaSeparated<BrokerAddress> {
    fn build_schema() -> Schema {
        build_list_schema(&format!("[^,]+:{PORT}"))
    }
}

impl ValueSchema for CommaSeparated<TrustedNetwork> {
    fn build_schema() -> Schema {
        build_list_schema(NETWORK)
    }
}

impl ValueSchema for ByteRate {
    fn build_schema() -> Schema {
        let (size, second) = (build_byte_count_pattern(), build_keyword_pattern(["s", "sec", "second"]));
        build_number_schema("integer", 1.0..=i64::MAX as f64, &format!("{size}{SPACES}(ps|/{SPACES}{second})?"))
    }
}

impl ValueSchema for RequestSize {
    fn build_schema() -> Schema {
        let (min, max) = Self::RANGE.into_inner();
        build_number_schema("integer", min as f64..=max as f64, &build_byte_count_pattern())
    }
}

impl ValueSchema for PortRange {
    fn build_schema() -> Schema {
        build_number_schema("integer", 1.0..=u16::MAX.into(), &format!("{PORT}({SPACES}-{SPACES}{PORT})?"))
    }
}

impl<const DEFAULT_PORT: u16> ValueSchema for ListenAddress<DEFAULT_PORT> {
    fn build_schema() -> Schema {
        build_string_schema(&format!(r"(localhost|[0-9.]+|\[.+\]):{PORT}"))
    }
}

macro_rules! impl_string_schema {
    ($($type:ty => $pattern:expr,)*) => {$(
        impl ValueSchema for $type {
            fn build_schema() -> Schema {
                build_string_schema(&$pattern)
            }
        }
    )*};
}

impl_string_schema! {
    // A number with a unit, or H:MM:SS.
    Window => format!(".*[0-9]({SPACES}[HMShmnsuµ]|:[0-9]).*"),
    // Days or hours, then a time zone.
    Schedule => r"[\s\S]*[A-Za-z0-9][\s\S]*[^!-~][A-Za-z][!-~]*",
    Mode => build_keyword_pattern(Mode::ALL.map(Mode::name)),
    Mechanism => build_keyword_pattern(PasswordMechanism::ALL.map(PasswordMechanism::name)),
    RoleArn => "arn(:.*)?:role/.*",
    CacheArn => "arn:[^:]*:elasticache:[^:]+:[^:]*:(serverlesscache|replicationgroup):[^:]+",
    HostPattern => r"[^:/]*\{[Ii][Dd]\}[^:/]*",
    // An IPv6 address has at least two colons.
    Host => r"[\w.-]+|\[?[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*\]?",
    Network => NETWORK,
}

impl ValueSchema for Name {
    fn build_schema() -> Schema {
        json_schema!({ "type": ["string", "number"], "minLength": 1 })
    }
}

// The fields of these two types list their values.
impl ValueSchema for Scope {}
impl ValueSchema for OverloadMode {}
impl ValueSchema for String {}

#[cfg(test)]
mod tests {
    use std::str::FromStr;

    use fancy_regex::Regex;

    use super::super::values::{Port, SessionName};
    use super::*;

    fn compile_pattern<T: ValueSchema>() -> Regex {
        Regex::new(T::build_schema().get("pattern").unwrap().as_str().unwrap()).unwrap()
    }

    /// Checks every concatenation of one token from each group. A group's tokens are separated by `|`.
    #[track_caller]
    fn assert_pattern_covers_parser<T: ValueSchema + FromStr>(groups: &[&str], invalid_values: &[&str]) {
        let pattern = compile_pattern::<T>();
        let texts = groups.iter().fold(vec![String::new()], |prefixes, group| {
            prefixes.iter().flat_map(|prefix| group.split('|').map(move |token| format!("{prefix}{token}"))).collect()
        });
        let valid_texts: Vec<_> = texts.iter().filter(|text| text.trim().parse::<T>().is_ok()).collect();
        assert!(!valid_texts.is_empty());
        valid_texts.iter().for_each(|text| assert!(pattern.is_match(text).unwrap(), "{text:?} must match"));
        for text in invalid_values {
            assert!(text.parse::<T>().is_err() && !pattern.is_match(text).unwrap(), "{text:?} must be rejected");
        }
    }

    #[test]
    fn byte_patterns_cover_parser_and_reject_ambiguous_values() {
        let numbers = "1|+2048|010|1_024|1.5|.5|2.|4096.0|1.0E7|1.5e3|20e-1|0|-1";
        let units = "|B|b|kB|KB|Kb|KiB|kIB|MB|mB|MiB|M|GiB|TB|PiB|EB|bytes|Bytes|bit";
        let invalid_values =
            ["10Mb", "10mb/s", "10Mbps", "10M", "10 Mbit/s", "1,024", "1.024", "10MB/min", "0", "0MB", "-1", ""];
        assert_pattern_covers_parser::<ByteRate>(
            &[numbers, "| |\u{a0}", units, "|ps| ps|/s| / Second|/SEC "],
            &invalid_values,
        );
        assert_pattern_covers_parser::<RequestSize>(&[numbers, "| ", units], &invalid_values);
    }

    #[test]
    fn other_patterns_cover_their_parsers() {
        let durations = ["|+|PT|pt", "1|0.5|1,5|20000|0:00:01", "| ", "|s|S|ms|us|µs|m|min|H|seconds", "| 5ms"];
        assert_pattern_covers_parser::<Window>(&durations, &["10", "fast"]);
        let schedules = ["|Mon-Fri|sat,sun ", "| 22:00-06:00", " |\u{a0}", "UTC|Etc/GMT+1|America/Port-au-Prince"];
        assert_pattern_covers_parser::<Schedule>(&schedules, &["Mon-Fri 22:00-06:00", "22:00-06:00"]);
        assert_pattern_covers_parser::<Host>(
            &["a.example.com|10.0.0.1|::1|[::1]|fd00:1:2::3"],
            &["a:9092", "http://a"],
        );
        assert_pattern_covers_parser::<HostPattern>(&["b-{id}|{ID}", ".example.com|.a.b."], &["b.example.com"]);
        let addresses = ["localhost|0.0.0.0|[::]|[fe80::1%2]", ":1|:65535"];
        assert_pattern_covers_parser::<ListenAddress<0>>(&addresses, &["19092", ":19092", "0.0.0.0:0"]);
        assert_pattern_covers_parser::<PortRange>(&["19100|+1", "|-19196| - 19196"], &["19100..19196"]);
        assert_pattern_covers_parser::<Network>(&["10.0.0.0|fd00::", "|/16"], &["example.com"]);
        assert_pattern_covers_parser::<Mechanism>(&["plain|SCRAM-sha-512"], &["AWS_MSK_IAM"]);
        assert_pattern_covers_parser::<Mode>(&["Shadow|enforce"], &["off"]);
        assert_pattern_covers_parser::<RoleArn>(&["arn:aws:iam::1:role/a/b"], &["Orders-Write"]);
        assert_pattern_covers_parser::<CacheArn>(&["arn:aws:elasticache:r:1:serverlesscache:c"], &["cache"]);
        assert_pattern_covers_parser::<SessionName>(&["a1|_+=,.@-"], &["a", "a b"]);
        assert_pattern_covers_parser::<Port>(&["1|+09092"], &["http"]);
    }
}
