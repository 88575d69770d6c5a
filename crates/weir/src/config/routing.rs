//! Converts `[listen]` to a routing mode, and detects port conflicts.

use std::collections::HashSet;
use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use weir_proxy::{BrokerPorts, PortMapping, Routing, Settings};

use super::addresses::{ListenAddress, PortRange};
use super::sections::{ListenSection, SniSection};

pub(super) fn build_routing(listen: &ListenSection) -> Result<Routing> {
    let range = listen.broker_ports.as_ref().map(|ports| ports.0.0.clone());
    let port_routing_keys = [
        ("advertised_host", listen.advertised_host.is_some()),
        ("broker_port_overrides", !listen.broker_port_overrides.is_empty()),
        ("mapped", listen.mapped.is_some()),
        ("broker_ports", range.is_some() && !listen.transparent),
    ];
    let conflicting_key = port_routing_keys.into_iter().find_map(|(key, is_set)| is_set.then_some(key));
    match (&listen.sni, listen.transparent, conflicting_key) {
        (None, false, _) => {
            let overrides = listen.broker_port_overrides.iter().map(|(id, port)| (id.0.0, port.0.0)).collect();
            let mapped = listen.mapped.as_ref();
            Ok(Routing::Ports {
                ports: BrokerPorts { range: range.unwrap_or(PortRange::default().0), overrides },
                advertised_host: listen.advertised_host.as_ref().map(|host| host.0.0.clone()),
                mapped: mapped.map(|mapped| PortMapping {
                    offset: mapped.offset.0.0,
                    advertised_host: mapped.advertised_host.0.0.clone(),
                }),
            })
        }
        (Some(_), true, _) => {
            bail!("listen.sni (new broker names) and listen.transparent (original broker names) are mutually exclusive")
        }
        (Some(_), _, Some(key)) => {
            bail!("listen.{key} conflicts with listen.sni, which serves all brokers on one port; remove it")
        }
        (None, _, Some(key)) => {
            bail!("listen.{key} conflicts with listen.transparent, which keeps the brokers' addresses; remove it")
        }
        (Some(SniSection { advertised_host, advertised_port }), ..) => {
            ensure!(listen.tls.is_some(), "listen.sni needs [listen.tls], because SNI is part of the TLS handshake");
            let host = advertised_host.as_ref().map(|pattern| pattern.0.clone());
            Ok(Routing::Sni {
                advertised_host: host.context(
                    "listen.sni.advertised_host is not set; use a pattern such as \"b-{id}.kafka.example.com\"",
                )?,
                advertised_port: advertised_port.as_ref().map(|port| port.0.0),
            })
        }
        (None, ..) => {
            ensure!(
                range.is_none() || listen.tls.is_some(),
                "listen.broker_ports in transparent mode is for DNS routing, which needs [listen.tls] to select a \
                 broker by SNI; a redirect needs only listen.bootstrap"
            );
            let extra_ports = range.into_iter().flatten().filter(|port| *port != listen.bootstrap.0.0.port());
            Ok(Routing::Transparent { extra_ports: extra_ports.collect() })
        }
    }
}

pub(super) fn check_port_conflicts(settings: &Settings, admin: SocketAddr) -> Result<()> {
    let Settings { bootstrap_addresses, listen, routing, .. } = settings;
    if let Routing::Ports { ports, .. } = routing {
        let mut override_ports = HashSet::new();
        for port in ports.overrides.values() {
            ensure!(
                override_ports.insert(port),
                "listen.broker_port_overrides: port {port} is assigned to two brokers; ports must be unique"
            );
        }
    }
    let (ports, bootstrap_port, admin_port) = (routing.broker_ports(), listen.port(), admin.port());
    ensure!(!ports.contains(&bootstrap_port), "listen.bootstrap: port {bootstrap_port} is one of listen.broker_ports");
    let shares_address = admin.ip() == listen.ip() || admin.ip().is_unspecified() || listen.ip().is_unspecified();
    if let Some(PortMapping { offset, .. }) = routing.mapped() {
        let listener_ports = || ports.iter().chain([&bootstrap_port]);
        let used_ports: HashSet<_> = listener_ports().chain(shares_address.then_some(&admin_port)).collect();
        ensure!(
            listener_ports().all(|port| port.checked_add(*offset).is_some_and(|mapped| !used_ports.contains(&mapped))),
            "listen.mapped.offset: each listener port plus {offset} must be unused and below 65536"
        );
    }
    if shares_address {
        ensure!(!ports.contains(&admin_port), "admin.listen: port {admin_port} is one of listen.broker_ports");
        ensure!(admin_port != bootstrap_port, "admin.listen: port {admin_port} is also used by listen.bootstrap");
    }
    for address in bootstrap_addresses {
        ensure!(
            !address.to_string().parse().is_ok_and(|ListenAddress::<0>(address)| address == *listen),
            "upstream.bootstrap: {address} is weir's own listen.bootstrap; use a broker's address"
        );
    }
    Ok(())
}
