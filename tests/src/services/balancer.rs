//! HAProxy as a TCP load balancer.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::{Process, create_temp_dir, wait_until};

pub struct LoadBalancer {
    _process: Process,
    _dir: TempDir,
}

impl LoadBalancer {
    /// Balances connections across `servers` round-robin. `options`, such as `send-proxy-v2`, apply to each server.
    pub fn start(listen_address: SocketAddr, servers: &[SocketAddr], options: &str) -> Self {
        let dir = create_temp_dir();
        let servers: String =
            servers.iter().zip(0..).map(|(address, index)| format!("server s{index} {address} {options}\n")).collect();
        let config = format!(
            "global\nmaxconn 200\nlisten kafka\nmode tcp\ntimeout connect 5s\ntimeout client 5m\ntimeout server 5m\n\
             retries 3\noption redispatch 1\nbind {listen_address}\n{servers}"
        );
        fs::write(dir.path().join("config"), config).expect("failed to write to the temporary directory");
        let mut haproxy = Command::new("haproxy");
        haproxy.args(["-db", "-f", "config"]).current_dir(&dir).stdin(Stdio::null()).stdout(Stdio::null());
        let mut process = Process::spawn("haproxy", &mut haproxy, &dir.path().join("stderr"));
        wait_until("HAProxy to listen", || {
            process.assert_running();
            TcpStream::connect(listen_address).is_ok()
        });
        Self { _process: process, _dir: dir }
    }
}
