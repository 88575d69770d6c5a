//! An isolated network namespace, in which a test may add addresses, host names and firewall rules.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::process::Command;
use std::{env, thread};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tempfile::TempDir;

use crate::system::{IN_NAMESPACE_VARIABLE, is_in_test_namespace};
use crate::{Process, create_temp_dir, generate_unique_name, get_weir_binary, toolchain};

pub struct NetworkNamespace {
    dir: TempDir,
}

impl NetworkNamespace {
    /// Runs the calling test again in a child process with new network and mount namespaces. Everything that `test`
    /// starts runs there, including shared clusters. Addresses in 10.9.0.0/16 and fd00:9::/32 are local.
    pub fn run_test(test: impl FnOnce(&Self)) {
        if is_in_test_namespace() {
            return test(&Self::set_up());
        }
        toolchain::install_all();
        let (name, dir) =
            (thread::current().name().expect("the current thread is not a test thread").to_owned(), create_temp_dir());
        let (mut unshare, output) = (Command::new("unshare"), dir.path().join("stdout"));
        if !rustix::process::geteuid().is_root() {
            unshare.args(["--map-root-user", "--map-auto"]);
        }
        unshare.args(["--net", "--mount"]).arg(env::current_exe().expect("failed to locate the test executable"));
        unshare
            .args(["--exact", "--include-ignored", "--nocapture", &name])
            .env(IN_NAMESPACE_VARIABLE, "1")
            .env("WEIR_BIN", get_weir_binary());
        unshare.stdout(File::create(&output).expect("failed to write to the temporary directory"));
        let status = Process::spawn("unshare", &mut unshare, &output.with_extension("log"))
            .wait_for_exit(5 * crate::DEFAULT_TIMEOUT);
        let output =
            [output.clone(), output.with_extension("log")].map(|file| fs::read_to_string(file).unwrap_or_default());
        assert!(status.success() && output[0].contains(" 1 passed"), "{}", output.concat());
        eprint!("{}", output[1]);
    }

    fn set_up() -> Self {
        let network = Self { dir: create_temp_dir() };
        assert_eq!(
            network.run_script("ip -oneline link show up"),
            "",
            "{IN_NAMESPACE_VARIABLE} is set, but this network is not new"
        );
        network.set_hosts("");
        network.run_script(
            "ip link set lo up; ip route add local 10.9.0.0/16 dev lo; ip -6 route add local fd00:9::/32 dev lo
             ip address add 10.9.0.1 dev lo; ip address add fd00:9::1 dev lo; sysctl -qw net.ipv6.ip_nonlocal_bind=1
             mount --bind hosts /etc/hosts",
        );
        network
    }

    /// Runs a shell script and returns its standard output. Panics if any command fails.
    #[track_caller]
    pub fn run_script(&self, script: &str) -> String {
        let output =
            Command::new("sh").args(["-ec", script]).current_dir(&self.dir).output().expect("failed to run sh");
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// Replaces `/etc/hosts`.
    pub fn set_hosts(&self, lines: &str) {
        self.write_hosts("hosts", lines);
    }

    /// Returns a wrapper command that gives one program a private `/etc/hosts` with `lines`.
    pub fn build_hosts_wrapper(&self, lines: &str) -> Vec<String> {
        let script = format!(
            "mount --bind {} /etc/hosts && exec \"$@\"",
            self.write_hosts(&generate_unique_name("hosts"), lines)
        );
        ["unshare", "--mount", "sh", "-c", &script, "sh"].map(String::from).to_vec()
    }

    /// Returns a wrapper command that runs a program as user `id`, for firewall rules, with access to the test's files.
    pub fn build_user_wrapper(id: u64) -> Vec<String> {
        let command = format!("setpriv --reuid={id} --inh-caps=+dac_override --ambient-caps=+dac_override");
        command.split(' ').map(String::from).collect()
    }

    /// Adds a client namespace, with addresses 10.8.0.2 and fd00:8::2, whose default route is through this one.
    pub fn add_client_host(&self) {
        self.run_script(
            "mount -t tmpfs none /run; ip netns add client; ip link add gateway type veth peer name eth0 netns client
             ip address add 10.8.0.1/24 dev gateway; ip address add fd00:8::1/64 dev gateway nodad
             ip link set gateway up; ip -n client link set lo up; ip -n client link set eth0 up
             ip -n client address add 10.8.0.2/24 dev eth0; ip -n client address add fd00:8::2/64 dev eth0 nodad
             ip -n client route add default via 10.8.0.1; ip -n client -6 route add default via fd00:8::1",
        );
    }

    /// Runs `task` in the client namespace, including the sockets and processes that it creates.
    pub fn run_on_client_host<T: Send>(&self, task: impl FnOnce() -> T + Send) -> T {
        let host = File::open("/run/netns/client").expect("add_client_host has not been called");
        let run_in_namespace = || {
            move_into_link_name_space(host.as_fd(), Some(LinkNameSpaceType::Network))
                .expect("failed to enter the client namespace");
            task()
        };
        thread::scope(|scope| scope.spawn(run_in_namespace).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn write_hosts(&self, name: &str, lines: &str) -> String {
        let (file, uname) = (self.dir.path().join(name), rustix::system::uname());
        let hosts = format!("127.0.0.1 localhost {}\n{lines}\n", uname.nodename().to_string_lossy());
        fs::write(&file, hosts).expect("failed to write to the temporary directory");
        file.display().to_string()
    }
}
