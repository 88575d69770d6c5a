//! Parsers for byte rates and sizes with units.

use std::ops::RangeInclusive;
use std::str::FromStr;

use weir_quota::BytesPerSecond;

#[derive(Debug)]
pub(super) struct ByteRate(pub BytesPerSecond);

impl FromStr for ByteRate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self)
    }
}

#[derive(Debug)]
pub(super) struct RequestSize(pub usize);

impl RequestSize {
    /// With a much larger limit, the first four bytes of a TLS handshake would be a valid frame size.
    pub const RANGE: RangeInclusive<u64> = 1024..=256 << 20;
}

impl Default for RequestSize {
    /// A broker's default `socket.request.max.bytes`.
    fn default() -> Self {
        Self(100 << 20)
    }
}

impl FromStr for RequestSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let size = BytesPerSecond::parse_byte_count(text).and_then(|size| match Self::RANGE.contains(&size) {
            true => Ok(size as usize),
            false => Err("is not from 1 KiB to 256 MiB"),
        });
        size.map(Self).map_err(|reason| format!("{text:?} {reason}; use a size such as \"100MiB\""))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn byte_rate_parses_common_notations() {
        for (text, bytes) in [
            ("1048576", 1 << 20),
            ("1048576.0", 1 << 20),
            ("1_048_576", 1 << 20),
            ("1.0E7", 10_000_000),
            ("10MiB/s", 10 << 20),
            ("12 MB/sec", 12_000_000),
            ("12\u{a0}MB / Second", 12_000_000),
            ("1.5 KiB", 1536),
            ("100KB/s", 100_000),
            ("5MBps", 5_000_000),
            ("1024 B/s", 1024),
            ("1024 bytes/s", 1024),
            ("9.223372036854776E18", 1 << 63),
        ] {
            assert_eq!(text.parse().map(|ByteRate(rate)| rate.get()), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn byte_rate_rejects_ambiguous_and_invalid_values() {
        for (text, reason) in [
            ("10Mb", "bits or bytes"),
            ("10mb/s", "bits or bytes"),
            ("10Mbps", "bits or bytes"),
            ("10M", "bits or bytes"),
            ("10 Mbit/s", "in bits"),
            ("1,024", "comma"),
            ("1.024", "whole number"),
            ("10MB/min", "per second"),
            ("10 XB/s", "unknown unit"),
            ("0", "less than one byte"),
            ("-1", "negative"),
            ("1e30", "too large"),
            ("NaN", "not a number"),
            ("inf", "not a number"),
            ("", "not a number"),
        ] {
            let message = text.parse::<ByteRate>().unwrap_err();
            assert!(message.contains(reason), "{message}");
        }
    }
}
