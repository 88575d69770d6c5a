use std::fmt;
use std::str::FromStr;

use rustls::pki_types::DnsName;

/// A host name with a placeholder for a broker id, such as `b-{id}.kafka.example.com`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostPattern {
    prefix: String,
    suffix: String,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} is not a host name with a dot, one {{id}} and no port or underscore, such as \"b-{{id}}.kafka.example.com\""
)]
pub struct ParseHostPatternError(String);

const ID_PLACEHOLDER: &str = "{id}";

impl HostPattern {
    pub(crate) fn format_host(&self, broker_id: i32) -> String {
        format!("{}{broker_id}{}", self.prefix, self.suffix)
    }

    /// `name` must be in lower case, without a trailing dot.
    pub(crate) fn parse_broker_id(&self, name: &str) -> Option<i32> {
        let digits = name.strip_prefix(&self.prefix)?.strip_suffix(&self.suffix)?;
        digits.parse().ok().filter(|id: &i32| *id >= 0 && id.to_string() == digits)
    }
}

impl FromStr for HostPattern {
    type Err = ParseHostPatternError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let lower = text.trim_end_matches('.').to_ascii_lowercase();
        let pattern = lower
            .split_once(ID_PLACEHOLDER)
            .map(|(prefix, suffix)| Self { prefix: prefix.into(), suffix: suffix.into() });
        // The Java client sends SNI only for a name that has a dot and no underscore.
        let is_valid_sni = |host: String| host.contains('.') && !host.contains('_') && DnsName::try_from(host).is_ok();
        pattern
            .filter(|pattern| is_valid_sni(pattern.format_host(i32::MAX)))
            .ok_or_else(|| ParseHostPatternError(text.into()))
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}{ID_PLACEHOLDER}{}", self.prefix, self.suffix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pattern_parses_only_hosts_that_it_formats() {
        let pattern: HostPattern = "B-{ID}.Example.com.".parse().unwrap();
        assert_eq!(pattern.format_host(1001), "b-1001.example.com");
        assert!([0, 7, i32::MAX].into_iter().all(|id| pattern.parse_broker_id(&pattern.format_host(id)) == Some(id)));
        for label in ["b-", "b-01", "b--1", "b-+1", "b-2147483648", "ab-1", "b-1.b-1", "bootstrap"] {
            assert_eq!(pattern.parse_broker_id(&format!("{label}.example.com")), None, "{label}");
        }
    }

    #[test]
    fn pattern_rejects_invalid_sni_names() {
        for text in [
            "b.example.com",
            "b_{id}.example.com",
            "b-{id}",
            "10.0.0.{id}",
            "{id}.{id}.com",
            "b-{id}.example.com:9092",
            "*.{id}.com",
        ] {
            assert!(text.parse::<HostPattern>().is_err(), "{text}");
        }
    }
}
