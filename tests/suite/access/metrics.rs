//! `/metrics` for a scraper on another host.

use std::net::{SocketAddr, TcpStream};

use serde_json::Value;
use weir_tests::{NetworkNamespace, Weir, wait_until};

use super::{create_token, run_cli, send_request};

#[test]
fn series_that_name_clients_need_token_off_loopback() {
    NetworkNamespace::run_test(|network| {
        network.add_client_host();
        // A rule for an address is charged before the broker is needed, so this test has no broker.
        let builder =
            Weir::builder(&["127.0.0.1:1"]).config("quota = [{ ip = '127.0.0.1', connection_creation_rate = 9 }]");
        let admin_address = SocketAddr::from(([10, 8, 0, 1], builder.bootstrap().port() + 1));
        let builder = builder.env("WEIR__ADMIN__LISTEN", &format!("[::]:{}", admin_address.port()));
        let weir = builder.env("WEIR_METRICS_TOKEN", "scrape-only\n").start();
        wait_until("a series with a rule on loopback", || {
            drop(TcpStream::connect(weir.bootstrap()).unwrap());
            weir.http_get("/metrics").unwrap().1.contains("127.0.0.1\\\"")
        });
        let scrape_metrics = |token: &str| {
            network.run_on_client_host(|| send_request(admin_address, token, "GET /metrics", &Value::Null))
        };

        let (status, text) = scrape_metrics("");
        assert!(status == 200 && text.contains("\nweir_connections ") && !text.contains("rule="), "{text}");
        assert!(text.contains("\nweir_metrics_restricted 1\n") && weir.read_log().contains("scrape without a token"));
        let mut promtool = std::process::Command::new("sh");
        promtool.args(["-c", "printf %s \"$0\" | promtool check metrics", &text]);
        Weir::capture_output(&mut promtool).unwrap();

        let viewer_token = create_token(&weir, "prometheus", "viewer");
        for token in [&viewer_token, "scrape-only"] {
            let (_, text) = scrape_metrics(token);
            assert!(text.contains("rule=") && text.contains("\nweir_metrics_restricted 0\n"), "{text}");
        }
        run_cli(&weir, "token revoke prometheus").unwrap();
        assert_eq!([&viewer_token, "wrong"].map(|token| scrape_metrics(token).0), [401; 2]);

        // A service mesh connects from loopback to the pod's address.
        let script = format!("curl --silent --noproxy '*' --interface 127.0.0.6 http://{admin_address}/metrics");
        assert!(network.run_script(&script).contains("\nweir_metrics_restricted 1\n"));
    });
}
