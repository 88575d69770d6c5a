//! Parses PROXY protocol v1 and v2 headers, in which a load balancer reports a connection's original addresses.

use std::net::SocketAddr;

use ppp::{PartialResult, v1, v2};

const MAX_V1_HEADER_LEN: usize = 107;

#[derive(Debug, PartialEq, Eq)]
pub struct ProxyHeader {
    pub length: usize,
    /// The source and destination addresses. `None` for a connection that the load balancer originates, such as a
    /// health check.
    pub addresses: Option<[SocketAddr; 2]>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum HeaderError {
    #[error("the connection did not start with a PROXY protocol header")]
    Missing,
    #[error("the PROXY protocol header is malformed: {0}")]
    Malformed(String),
}

/// Whether `input` is consistent with the v1 or v2 signature. Four bytes are enough to distinguish it from Kafka.
pub fn is_header_prefix(input: &[u8]) -> bool {
    [b"PROXY ", v2::PROTOCOL_PREFIX]
        .iter()
        .any(|signature| input.iter().zip(*signature).all(|(byte, expected)| byte == expected))
}

/// Returns `None` if `input` is an incomplete header.
pub fn parse(input: &[u8]) -> Result<Option<ProxyHeader>, HeaderError> {
    match input {
        _ if !is_header_prefix(input) => Err(HeaderError::Missing),
        [b'P', ..] => parse_v1(input),
        _ => parse_v2(input),
    }
}

fn parse_v1(input: &[u8]) -> Result<Option<ProxyHeader>, HeaderError> {
    // `ppp` reports some incomplete lines as malformed.
    if input.len() < MAX_V1_HEADER_LEN && !input.contains(&b'\n') {
        return Ok(None);
    }
    let header = v1::Header::try_from(input).map_err(|error| HeaderError::Malformed(error.to_string()))?;
    let addresses = match header.addresses {
        v1::Addresses::Tcp4(addresses) => Some(convert_ipv4(addresses)),
        v1::Addresses::Tcp6(addresses) => Some(convert_ipv6(addresses)),
        v1::Addresses::Unknown => None,
    };
    Ok(Some(ProxyHeader { length: header.header.len(), addresses }))
}

fn parse_v2(input: &[u8]) -> Result<Option<ProxyHeader>, HeaderError> {
    let header = match v2::Header::try_from(input) {
        Err(error) if error.is_incomplete() => return Ok(None),
        header => header.map_err(|error| HeaderError::Malformed(error.to_string()))?,
    };
    let addresses = match (header.command, header.addresses) {
        (v2::Command::Proxy, v2::Addresses::IPv4(addresses)) => Some(convert_ipv4(addresses)),
        (v2::Command::Proxy, v2::Addresses::IPv6(addresses)) => Some(convert_ipv6(addresses)),
        _ => None,
    };
    Ok(Some(ProxyHeader { length: header.len(), addresses }))
}

fn convert_ipv4(addresses: v1::IPv4) -> [SocketAddr; 2] {
    [
        (addresses.source_address, addresses.source_port).into(),
        (addresses.destination_address, addresses.destination_port).into(),
    ]
}

fn convert_ipv6(addresses: v1::IPv6) -> [SocketAddr; 2] {
    [
        (addresses.source_address, addresses.source_port).into(),
        (addresses.destination_address, addresses.destination_port).into(),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_v2_header(command: u8, family: u8, payload: &[u8]) -> Vec<u8> {
        [b"\r\n\r\n\0\r\nQUIT\n", &[0x20 | command, family, 0, payload.len() as u8][..], payload].concat()
    }

    #[test]
    fn parse_waits_for_complete_header_and_ignores_trailing_bytes() {
        let v4 = [192, 0, 2, 7, 10, 0, 0, 1, 0, 5, 0x23, 0x8a];
        let [source, destination] = [1, 2].map(|suffix: u128| suffix.to_be_bytes());
        let with_endpoint_id = [&v4[..], b"\xea\0\x05\x01vpce"].concat();
        for (header, addresses) in [
            (b"PROXY TCP4 192.0.2.7 10.0.0.1 5 9098\r\n".to_vec(), Some(["192.0.2.7:5", "10.0.0.1:9098"])),
            (b"PROXY TCP6 ::1 ::2 5 9098\r\n".to_vec(), Some(["[::1]:5", "[::2]:9098"])),
            (b"PROXY UNKNOWN\r\n".to_vec(), None),
            (build_v2_header(1, 0x11, &with_endpoint_id), Some(["192.0.2.7:5", "10.0.0.1:9098"])),
            (
                build_v2_header(1, 0x21, &[&source[..], &destination, &v4[8..]].concat()),
                Some(["[::1]:5", "[::2]:9098"]),
            ),
            (build_v2_header(0, 0x11, &v4), None),
            (build_v2_header(0, 0, &[]), None),
        ] {
            assert!((0..header.len()).all(|available| parse(&header[..available]) == Ok(None)), "{header:?}");
            let addresses = addresses.map(|addresses| addresses.map(|address| address.parse().unwrap()));
            let with_payload = [&header[..], b"\0\0\0\r\n\xff"].concat();
            assert_eq!(parse(&with_payload), Ok(Some(ProxyHeader { length: header.len(), addresses })));
        }
    }

    #[test]
    fn parse_rejects_missing_and_malformed_headers() {
        for input in [&b"\0"[..], b"\x16\x03", b"PO", b"\r\n\r\n\x01"] {
            assert_eq!(parse(input), Err(HeaderError::Missing));
        }
        let unterminated = [&b"PROXY "[..], &[b'1'; 101]].concat();
        for malformed in [
            b"PROXY TCP4 1.2.3 10.0.0.1 5 9098\r\n",
            &b"PROXY TCP4\n"[..],
            &unterminated,
            &build_v2_header(1, 0x11, &[1]),
        ] {
            assert!(matches!(parse(malformed), Err(HeaderError::Malformed(_))), "{malformed:?}");
        }
    }
}
