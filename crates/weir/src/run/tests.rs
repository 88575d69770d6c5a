//! Runs the whole proxy in this process, in front of a fake broker on loopback.

use std::fs::{self, File};
use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::*;

/// ListGroups v0 with correlation id 7 and client.id `a`, and a response with no groups.
const REQUEST: &[u8] = b"\0\0\0\x0b\0\x10\0\0\0\0\0\x07\0\x01a";
const RESPONSE: &[u8] = b"\0\0\0\x0a\0\0\0\x07\0\0\0\0\0\0";
const TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

#[tokio::test]
async fn thread_panic_drains_saves_state_and_fails() {
    let dir = tempfile::tempdir().unwrap();
    let [config_path, log_path, debts_path] = ["weir.toml", "log", "debts.json"].map(|name| dir.path().join(name));
    tracing_subscriber::fmt().with_ansi(false).with_writer(File::create(&log_path).unwrap()).init();
    let broker = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let listeners = [(); 3].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let [bootstrap, admin, broker_listener] = listeners.map(|listener| listener.local_addr().unwrap());
    let (upstream, broker_port) = (broker.local_addr().unwrap(), broker_listener.port());
    // One request leaves this bucket below its burst but not in debt, so only the save at shutdown writes it.
    let config = format!(
        "state_dir = '.'\nworkers = 1\nwindow = '60s'\nupstream.bootstrap = '{upstream}'\nadmin.listen = '{admin}'\n\
         listen = {{ bootstrap = '{bootstrap}', broker_ports = '{broker_port}-{broker_port}' }}\n\
         [[quota]]\nclient_id = 'a'\nrequest_rate = 0.03"
    );
    fs::write(&config_path, config).unwrap();
    // With a saved broker list, weir routes the client without discovery, which the fake broker does not support.
    let brokers = serde_json::json!({
        "format": 1, "bootstrap": [upstream], "brokers": [{ "id": 0, "host": "127.0.0.1", "port": upstream.port() }],
    });
    fs::write(dir.path().join("brokers.json"), brokers.to_string()).unwrap();

    let supervisor = Supervisor::default();
    let scenario = async {
        wait_for_readiness_status(admin, "200").await;
        let mut client = TcpStream::connect(broker_listener).await.unwrap();
        client.write_all(REQUEST).await.unwrap();
        let mut broker_connection = accept_request(&broker).await;

        supervisor.spawn_thread("weir-faulty", |_| panic!("injected")).unwrap();
        wait_for_readiness_status(admin, "503").await;
        broker_connection.write_all(RESPONSE).await.unwrap();
        let mut received = Vec::new();
        client.read_to_end(&mut received).await.unwrap();
        assert_eq!(received, RESPONSE);
    };
    let source = ConfigSource { config: Some(config_path), upstream: Vec::new() };
    let (result, scenario_result) =
        tokio::join!(timeout(TIMEOUT, serve_clients(source, &supervisor)), timeout(TIMEOUT, scenario));
    let error = result.unwrap().unwrap_err();

    assert_eq!(error.downcast_ref(), Some(&TaskFailure::Panicked("weir-faulty")), "{error:#}");
    scenario_result.unwrap();
    assert!(fs::read_to_string(log_path).unwrap().contains("background task failed task=\"weir-faulty\""));
    assert!(fs::read_to_string(debts_path).unwrap().contains("[[\""));
}

async fn wait_for_readiness_status(admin: SocketAddr, expected_status: &str) {
    let mut response = String::new();
    while response.split(' ').nth(1) != Some(expected_status) {
        sleep(POLL_INTERVAL).await;
        response.clear();
        if let Ok(mut stream) = TcpStream::connect(admin).await {
            stream.write_all(b"GET /readyz HTTP/1.0\r\n\r\n").await.unwrap();
            stream.read_to_string(&mut response).await.unwrap();
        }
    }
}

/// Returns the connection that carries [`REQUEST`], and closes those that weir opens for broker discovery.
async fn accept_request(broker: &TcpListener) -> TcpStream {
    loop {
        let (mut stream, mut received) = (broker.accept().await.unwrap().0, [0; REQUEST.len()]);
        if stream.read_exact(&mut received).await.is_ok() && received == REQUEST {
            return stream;
        }
    }
}
