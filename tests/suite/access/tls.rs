//! TLS on the admin port.

use std::fs;
use std::process::Command;

use weir_tests::{CertificateAuthority, Cluster, Process, Weir, create_temp_dir, wait_until};

#[test]
fn admin_tls_serves_commands_and_reloads_certificate() {
    let (authority, dir) = (CertificateAuthority::generate(), create_temp_dir());
    let [cert_file, key_file] = ["admin.crt", "admin.key"].map(|name| dir.path().join(name));
    let certificate = authority.issue_server_certificate(&["localhost"]);
    fs::copy(&certificate.cert_file, &cert_file).and(fs::copy(&certificate.key_file, &key_file)).unwrap();
    let mut weir = Weir::start(Cluster::shared(), "");
    let config = weir.render_config(&format!("admin.tls = {{ cert_file = {cert_file:?}, key_file = {key_file:?} }}"));
    let tls_config_file = dir.path().join("weir.toml");
    fs::write(&tls_config_file, config).unwrap();
    weir.kill_process();
    let mut command = Weir::build_command();
    command.args(["run", "--config"]).arg(&tls_config_file);
    let mut process = Process::spawn("weir", &mut command, &dir.path().join("stderr"));

    let run_command = |arguments: &str, env: &[(&str, &str)]| {
        Weir::capture_output(Weir::build_command().args(arguments.split(' ')).envs(env.iter().copied()))
    };
    // As in the image, only the state directory is known. The certificate is not valid for 127.0.0.1.
    let state_dir = weir.state_dir();
    let is_healthy = || run_command("health", &[("WEIR__STATE_DIR", state_dir.to_str().unwrap())]).is_ok();
    wait_until("the health check to pass", || (process.assert_running(), is_healthy()).1);
    assert!(weir.http_get("/readyz").is_err());
    let run_with_config = |arguments| run_command(&format!("{arguments} --config {}", tls_config_file.display()), &[]);
    let token = run_with_config("token create --name remote --role viewer").unwrap();
    assert!(!run_with_config("doctor").unwrap().contains("admin.listen"));

    let list_quotas = |host: &str, ca_file: Option<&std::path::Path>| {
        let url = format!("https://{host}:{}", weir.admin_address().port());
        let mut env = vec![("WEIR_ADMIN", &*url), ("WEIR_ADMIN_TOKEN", &*token)];
        env.extend(ca_file.map(|file| ("WEIR_ADMIN_CA_FILE", file.to_str().unwrap())));
        run_command("quota list", &env)
    };
    list_quotas("localhost", Some(&authority.ca_file())).unwrap();
    assert!(list_quotas("localhost", None).unwrap_err().contains("--admin-ca-file"));
    assert!(list_quotas("127.0.0.1", Some(&authority.ca_file())).unwrap_err().contains("not valid for name"));

    let mut openssl = Command::new("openssl");
    openssl.args("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost".split(' '));
    Weir::capture_output(openssl.arg("-keyout").arg(&key_file).arg("-out").arg(&cert_file)).unwrap();
    wait_until("the self-signed certificate", || list_quotas("localhost", Some(&cert_file)).is_ok() && is_healthy());

    fs::write(&key_file, "").unwrap();
    assert!(run_with_config("check").unwrap_err().contains("admin.tls: "));
    wait_until("the key to be refused", || process.read_log().contains("changed certificates refused"));
    assert!(is_healthy());

    process.kill();
    weir.restart_process();
    assert!(is_healthy(), "the state directory must not imply TLS after admin.tls is removed");
}
