//! A private network namespace for a benchmark, with a chosen congestion control and delayed loopback ports.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use tun_rs::DeviceBuilder;

const IN_NAMESPACE_VARIABLE: &str = "BENCH_HAS_OWN_NETWORK";
/// That of a VPC.
const MTU: u16 = 9001;

/// Restarts this process in a new network namespace, and returns there.
pub fn enter_namespace(congestion_control: &str) -> Result<()> {
    if env::var_os(IN_NAMESPACE_VARIABLE).is_none() {
        let mut command = Command::new("unshare");
        command.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user")).arg("--net");
        command.arg(env::current_exe()?).args(env::args_os().skip(1)).env(IN_NAMESPACE_VARIABLE, "1");
        return Err(command.env("WEIR_BIN", weir_tests::get_weir_binary()).exec()).context("cannot run unshare");
    }
    ensure!(run_ip("-oneline link show up")?.is_empty(), "{IN_NAMESPACE_VARIABLE} is set, but this network is not new");
    run_ip("link set lo up")?;
    // librdkafka resolves no IPv4 address on a host that has only 127.0.0.1.
    run_ip("address add 10.9.0.1 dev lo")?;
    fs::write("/proc/sys/net/ipv4/tcp_congestion_control", congestion_control)
        .with_context(|| format!("cannot set the congestion control to {congestion_control}"))
}

/// Routes the packets of chosen loopback ports through a TUN device, whose reader writes them back after a delay.
/// Unlike a TCP relay, it delays acknowledgements too, so windows and buffers limit throughput as on a real link.
pub struct DelayLine(());

impl DelayLine {
    /// Call it once, after [`enter_namespace`].
    pub fn start(round_trip: Duration) -> Result<Self> {
        ensure!(env::var_os(IN_NAMESPACE_VARIABLE).is_some(), "a delay needs a private network namespace");
        let device = Arc::new(DeviceBuilder::new().name("delay").build_sync()?);
        for setting in ["route_localnet", "accept_local"] {
            fs::write(format!("/proc/sys/net/ipv4/conf/all/{setting}"), "1")?;
        }
        run_ip(&format!("link set delay up mtu {MTU} txqueuelen 10000"))?;
        [
            "route add default dev delay src 127.0.0.1 table 100",
            "rule add priority 20 lookup local",
            "rule delete priority 0",
        ]
        .into_iter()
        .try_for_each(|arguments| run_ip(arguments).map(drop))?;

        let (sender, packets) = mpsc::channel();
        let reader = Arc::clone(&device);
        thread::spawn(move || {
            let mut buffer = [0; MTU as usize];
            while let Ok(length) = reader.recv(&mut buffer) {
                _ = sender.send((Instant::now() + round_trip / 2, buffer[..length].to_vec()));
            }
        });
        thread::spawn(move || {
            for (due_at, packet) in packets {
                thread::sleep(due_at.saturating_duration_since(Instant::now()));
                _ = device.send(&packet);
            }
        });
        Ok(Self(()))
    }

    /// Runs `operation` while new connections to `port` are delayed.
    pub fn run_with_delay<T>(&self, port: u16, operation: impl FnOnce() -> T) -> Result<T> {
        let change_rules = |verb| {
            let format_rule = |field| format!("rule {verb} priority 10 iif lo ipproto tcp {field} {port} lookup 100");
            ["sport", "dport"].into_iter().try_for_each(|field| run_ip(&format_rule(field)).map(drop))
        };
        change_rules("add")?;
        let result = operation();
        change_rules("delete").map(|()| result)
    }
}

fn run_ip(arguments: &str) -> Result<String> {
    let output = Command::new("ip").args(arguments.split(' ')).output().context("cannot run ip, from iproute2")?;
    ensure!(output.status.success(), "ip {arguments}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}
