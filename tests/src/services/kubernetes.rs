//! A real Kubernetes API server and etcd, with no nodes. It validates and admits objects but runs no pods.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Once, OnceLock};

use base64::prelude::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    CertificateAuthority, DEFAULT_TIMEOUT, PortBlock, Process, Weir, create_temp_dir, toolchain, wait_for, wait_until,
};

pub struct Kubernetes {
    _servers: [Process; 2],
    _ports: PortBlock,
    dir: TempDir,
}

/// A namespace that enforces the `restricted` pod security level.
pub struct Namespace {
    name: String,
    config: PathBuf,
}

/// A container's arguments and environment as a kubelet would resolve them, with volumes in a temporary directory.
pub struct Container {
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
    _root: TempDir,
}

impl Kubernetes {
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<Kubernetes> = OnceLock::new();
        SHARED.get_or_init(Self::start)
    }

    fn start() -> Self {
        let (ports, dir, authority) = (PortBlock::reserve(), create_temp_dir(), CertificateAuthority::generate());
        let [client, peer] = [0, 1].map(|index| format!("http://{}", ports.address(index)));
        let (port, certificate) = (ports.address(2).port(), authority.issue_server_certificate(&["127.0.0.1"]));
        let [cert, key] = [&certificate.cert_file, &certificate.key_file].map(|file| file.display());
        fs::write(dir.path().join("tokens"), "token,admin,1,system:masters")
            .expect("failed to write to the temporary directory");
        fs::copy(authority.ca_file(), dir.path().join("ca.crt")).expect("failed to write to the temporary directory");
        let config = json!({
            "current-context": "test",
            "clusters": [{ "name": "test", "cluster": { "server": format!("https://127.0.0.1:{port}"), "certificate-authority": "ca.crt" } }],
            "users": [{ "name": "test", "user": { "token": "token" } }],
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test" } }],
        });
        fs::write(dir.path().join("config"), config.to_string()).expect("failed to write to the temporary directory");

        let etcd_args = format!(
            "--listen-client-urls={client} --advertise-client-urls={client} --listen-peer-urls={peer} \
             --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"
        );
        let api_server_args = format!(
            "--etcd-servers={client} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port} \
             --endpoint-reconciler-type=none --tls-cert-file={cert} --tls-private-key-file={key} \
             --token-auth-file=tokens --service-account-issuer=tests --service-account-key-file={cert} \
             --service-account-signing-key-file={key} --service-cluster-ip-range=10.96.0.0/16"
        );
        let mut servers = [("etcd", etcd_args), ("kube-apiserver", api_server_args)].map(|(name, args)| {
            let mut command = toolchain::build_program_command(name);
            command.args(args.split(' ')).current_dir(&dir).stdin(Stdio::null()).stdout(Stdio::null());
            Process::spawn(name, &mut command, &dir.path().join(name))
        });
        let default_namespace = Namespace { name: "default".into(), config: dir.path().join("config") };
        wait_until("the API server to be ready", || {
            servers.iter_mut().for_each(Process::assert_running);
            std::thread::sleep(std::time::Duration::from_millis(300));
            default_namespace.run_kubectl(&["get", "--raw", "/readyz"], "").is_ok()
        });
        Self { _servers: servers, _ports: ports, dir }
    }

    pub fn create_namespace(&self, name: &str) -> Namespace {
        let namespace = Namespace { name: name.into(), config: self.dir.path().join("config") };
        let labels = json!({ "pod-security.kubernetes.io/enforce": "restricted" });
        let manifest =
            json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": name, "labels": labels } });
        // No controller manager is running to create the default service account.
        let service_account =
            json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": { "name": "default" } });
        namespace.apply_manifests(&format!("{manifest}\n{service_account}")).expect("failed to create the namespace");
        namespace
    }
}

impl Namespace {
    /// Returns standard output on success and standard error on failure, as the other commands do.
    pub fn run_helm(&self, args: &str) -> Result<String, String> {
        let mut helm = self.build_command("helm");
        let home = self.config.with_file_name("helm");
        helm.envs(["HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"].map(|name| (name, &home)));
        Weir::capture_output(helm.args(args.split_whitespace()))
    }

    /// Defines PodMonitor and PrometheusRule for every namespace.
    pub fn install_prometheus_operator_crds(&self) {
        static INSTALLED: Once = Once::new();
        INSTALLED.call_once(|| {
            let files = format!("--filename={}", toolchain::fetch_prometheus_operator_crds().display());
            self.run_kubectl(&["create", &files], "").expect("failed to create the CRDs");
            wait_until("the CRDs to be served", || {
                self.run_kubectl(&["get", "podmonitors,prometheusrules"], "").is_ok()
            });
        });
    }

    /// Waits for Job `name`, calls `run` in place of its container, and records the result as the Job controller would.
    pub fn complete_job(
        &self,
        name: &str,
        run: impl FnOnce(Container) -> Result<String, String>,
    ) -> Result<String, String> {
        let object = format!("job/{name}");
        let job = wait_for("a new Job", DEFAULT_TIMEOUT, || {
            self.get_object(&object).ok().filter(|job| job["status"] == json!({}))
        });
        self.admit_pod(&job).expect("the Job's pod was rejected");
        let container_name = expect_string(&job["spec"]["template"]["spec"]["containers"][0]["name"]);
        let result = run(self.prepare_container(&job, &container_name));

        let time = &job["metadata"]["creationTimestamp"];
        let (condition_types, mut status) = match result {
            Ok(_) => (["SuccessCriteriaMet", "Complete"], json!({ "succeeded": 1, "completionTime": time })),
            Err(_) => (["FailureTarget", "Failed"], json!({ "failed": 1 })),
        };
        status["startTime"] = time.clone();
        status["conditions"] = json!(condition_types.map(|name| json!({ "type": name, "status": "True" })));
        let patch = json!({ "status": status }).to_string();
        self.run_kubectl(&["patch", &object, "--subresource=status", "--type=merge", "--patch", &patch], "")
            .expect("failed to update the Job's status");
        result
    }

    pub fn run_kubectl(&self, args: &[&str], input: &str) -> Result<String, String> {
        let mut file = tempfile::tempfile().expect("failed to write a temporary file");
        file.write_all(input.as_bytes())
            .and_then(|()| std::io::Seek::rewind(&mut file))
            .expect("failed to write a temporary file");
        let mut kubectl = self.build_command("kubectl");
        Weir::capture_output(kubectl.env("KUBECACHEDIR", self.config.with_file_name("cache")).args(args).stdin(file))
    }

    pub fn apply_manifests(&self, manifests: &str) -> Result<String, String> {
        self.run_kubectl(&["apply", "--validate=strict", "--warnings-as-errors", "--filename=-"], manifests)
    }

    pub fn get_object(&self, object: &str) -> Result<Value, String> {
        self.run_kubectl(&["get", object, "--output=json"], "")
            .map(|text| serde_json::from_str(&text).expect("invalid JSON"))
    }

    /// Creates a pod from the template of `workload`, because pod security is enforced only on pods.
    pub fn admit_pod(&self, workload: &Value) -> Result<String, String> {
        let mut spec = workload["spec"]["template"]["spec"].clone();
        if let Some(claims) = workload["spec"]["volumeClaimTemplates"].as_array() {
            let volume = |name| json!({ "name": name, "persistentVolumeClaim": { "claimName": name } });
            spec["volumes"] = claims.iter().map(|claim| volume(&claim["metadata"]["name"])).collect();
        }
        let pod = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "generateName": "pod-" }, "spec": spec });
        self.run_kubectl(&["create", "--filename=-"], &pod.to_string())
    }

    /// Resolves container `name` of `workload`. Paths under a mount, in arguments and files, are rewritten to the
    /// temporary directory.
    pub fn prepare_container(&self, workload: &Value, name: &str) -> Container {
        let (pod, root) = (&workload["spec"]["template"]["spec"], create_temp_dir());
        let container =
            iter_array(&pod["containers"]).chain(iter_array(&pod["initContainers"])).find(|item| item["name"] == name);
        let container = container.expect("the workload has no container with that name");
        let mounts: Vec<_> = iter_array(&container["volumeMounts"])
            .map(|item| (expect_string(&item["mountPath"]), &item["name"]))
            .collect();
        let relocate_paths = |text: String| {
            let word = |word: &str| match mounts.iter().any(|(path, _)| Path::new(word).starts_with(path)) {
                true => format!("{}{word}", root.path().display()),
                false => word.to_owned(),
            };
            text.split('\n')
                .map(|line| line.split(' ').map(word).collect::<Vec<_>>().join(" "))
                .collect::<Vec<_>>()
                .join("\n")
        };
        for (path, name) in &mounts {
            let dir = PathBuf::from(relocate_paths(path.clone()));
            fs::create_dir_all(&dir).expect("failed to write to the temporary directory");
            let volume = iter_array(&pod["volumes"]).find(|volume| volume["name"] == **name);
            for (file, content) in volume.map(|volume| self.read_volume_files(volume)).unwrap_or_default() {
                fs::write(dir.join(file), relocate_paths(content)).expect("failed to write to the temporary directory");
            }
        }
        let resolve_variable = |entry: &Value| match &entry["valueFrom"]["secretKeyRef"] {
            Value::Null => (expect_string(&entry["name"]), expect_string(&entry["value"])),
            source => (
                expect_string(&entry["name"]),
                self.read_secret(&expect_string(&source["name"]), &expect_string(&source["key"])),
            ),
        };
        let env: Vec<_> = iter_array(&container["env"]).map(resolve_variable).collect();
        let expand_arg = |arg| {
            env.iter().fold(relocate_paths(expect_string(arg)), |arg, (name, value)| {
                arg.replace(&format!("$({name})"), value)
            })
        };
        Container { args: iter_array(&container["args"]).map(expand_arg).collect(), env, _root: root }
    }

    pub fn read_secret(&self, name: &str, key: &str) -> String {
        let encoded =
            expect_string(&self.get_object(&format!("secret/{name}")).expect("the secret does not exist")["data"][key]);
        String::from_utf8(BASE64_STANDARD.decode(encoded).expect("invalid base64")).expect("invalid text")
    }

    fn read_volume_files(&self, volume: &Value) -> Vec<(String, String)> {
        let data = |kind, name: &Value| {
            self.get_object(&format!("{kind}/{}", expect_string(name))).expect("the mounted object does not exist")["data"].clone()
        };
        let keys = |data: &Value| data.as_object().expect("the object has no data").keys().cloned().collect::<Vec<_>>();
        match (&volume["configMap"]["name"], &volume["secret"]["secretName"]) {
            (Value::Null, Value::Null) => Vec::new(),
            (Value::Null, name) => {
                let mut items: Vec<_> = iter_array(&volume["secret"]["items"])
                    .map(|item| (expect_string(&item["path"]), expect_string(&item["key"])))
                    .collect();
                if items.is_empty() {
                    items.extend(keys(&data("secret", name)).into_iter().map(|key| (key.clone(), key)));
                }
                items.into_iter().map(|(path, key)| (path, self.read_secret(&expect_string(name), &key))).collect()
            }
            (name, _) => {
                let data = data("configmap", name);
                keys(&data).into_iter().map(|key| (key.clone(), expect_string(&data[key]))).collect()
            }
        }
    }

    fn build_command(&self, program: &str) -> Command {
        let mut command = toolchain::build_program_command(program);
        command.env("KUBECONFIG", &self.config).current_dir(toolchain::get_source_path(".."));
        command.arg("--namespace").arg(&self.name);
        command
    }
}

fn iter_array(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn expect_string(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string")).into()
}
