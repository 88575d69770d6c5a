use std::fmt;
use std::num::NonZeroU64;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct BytesPerSecond(NonZeroU64);

impl BytesPerSecond {
    /// Returns `None` for zero, because a zero rate never repays a debt.
    pub fn new(bytes: u64) -> Option<Self> {
        NonZeroU64::new(bytes).map(Self)
    }

    pub fn get(self) -> u64 {
        self.0.get()
    }

    pub fn compute_bytes_in(self, duration: Duration) -> u64 {
        (self.get() as f64 * duration.as_secs_f64()) as u64
    }

    /// Parses a size such as `10MiB`. The error completes a sentence whose subject is `text`.
    pub fn parse_byte_count(text: &str) -> Result<u64, &'static str> {
        let text = text.trim();
        let number = text.trim_end_matches(char::is_alphabetic);
        let unit = &text[number.len()..];
        if number.contains(',') {
            return Err("is ambiguous: a comma may mark thousands or decimals");
        }
        let number = number.trim().replace('_', "").parse::<f64>().map_err(|_| "is not a number of bytes")?;
        let bytes = match unit.to_lowercase().as_str() {
            "" | "bytes" if number.fract() == 0.0 => number,
            "" | "bytes" => return Err("is not a whole number of bytes"),
            lowercase_unit if lowercase_unit.contains("bit") => return Err("is in bits, and quotas count bytes"),
            _ => match format!("1{unit}").parse::<ByteSize>() {
                Ok(size) if unit.ends_with('B') => number * size.as_u64() as f64,
                Ok(_) => return Err("is ambiguous: without a capital B it may mean bits or bytes"),
                Err(_) => return Err("has an unknown unit"),
            },
        };
        match bytes {
            ..0.0 => Err("is negative"),
            // Kafka stores a rate in a signed 64-bit integer.
            _ if bytes <= i64::MAX as f64 => Ok(bytes.round() as u64),
            _ => Err("is too large"),
        }
    }
}

impl FromStr for BytesPerSecond {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let size = match text.split_once('/') {
            None => Ok(text.strip_suffix("ps").unwrap_or(text)),
            Some((size, time_unit)) if ["s", "sec", "second"].contains(&time_unit.trim().to_lowercase().as_str()) => {
                Ok(size)
            }
            Some(_) => Err("is not per second"),
        };
        let rate = size
            .and_then(Self::parse_byte_count)
            .and_then(|bytes| Self::new(bytes).ok_or("is less than one byte per second"));
        rate.map_err(|reason| format!("{text:?} {reason}; use a rate such as 1048576, \"10MB/s\" or \"10MiB/s\""))
    }
}

/// Uses the largest unit that gives an integer, so the output parses to the same rate.
impl fmt::Display for BytesPerSecond {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        const UNITS: [(u64, &str); 6] = [
            (1 << 30, "GiB"),
            (1_000_000_000, "GB"),
            (1 << 20, "MiB"),
            (1_000_000, "MB"),
            (1 << 10, "KiB"),
            (1000, "kB"),
        ];
        let (size, unit) = UNITS.into_iter().find(|(size, _)| self.get().is_multiple_of(*size)).unwrap_or((1, "B"));
        write!(formatter, "{} {unit}/s", self.get() / size)
    }
}
