use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use weir_wire::addresses::Node;

/// An address whose host has not been resolved.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct HostPort {
    pub host: String,
    pub port: u16,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not HOST:PORT, such as \"kafka-1:9092\" or \"[::1]:9092\"")]
pub struct ParseHostPortError(String);

impl HostPort {
    pub(crate) fn from_node(node: &Node) -> Self {
        Self { host: node.host.clone(), port: node.port as u16 }
    }

    pub(crate) fn matches_node(&self, node: &Node) -> bool {
        self.host == node.host && i32::from(self.port) == node.port
    }

    /// Validates a host name or an IP address, and strips the brackets from an IPv6 address.
    pub fn parse_host(text: &str) -> Option<&str> {
        let unbracketed = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
        let is_name =
            text.len() <= 253 && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
        ((is_name && !text.is_empty()) || unbracketed.parse::<Ipv6Addr>().is_ok()).then_some(unbracketed)
    }
}

impl FromStr for HostPort {
    type Err = ParseHostPortError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed = text.rsplit_once(':').and_then(|(host, port)| {
            let host =
                Self::parse_host(host).filter(|unbracketed| !unbracketed.contains(':') || host.starts_with('['))?;
            Some(Self { host: host.into(), port: port.parse().ok().filter(|port| *port > 0)? })
        });
        parsed.ok_or_else(|| ParseHostPortError(text.into()))
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(formatter, "[{}]:{}", self.host, self.port),
            false => write!(formatter, "{}:{}", self.host, self.port),
        }
    }
}
