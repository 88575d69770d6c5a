//! The systemd unit.

use std::fs;
use std::process::Command;

use weir_tests::{Weir, create_temp_dir, get_weir_binary};

use super::read_project_file;

#[test]
fn unit_is_valid_and_has_low_exposure() {
    let directory = create_temp_dir();
    let (file, unit) = (directory.path().join("weir.service"), read_project_file("deploy/systemd/weir.service"));
    fs::write(&file, unit.replace("/usr/local/bin/weir", get_weir_binary().to_str().unwrap())).unwrap();

    // An unknown key is only a warning, which names the file.
    let output = Command::new("systemd-analyze").arg("verify").arg(&file).output().unwrap();
    assert!(output.status.success() && !String::from_utf8_lossy(&output.stderr).contains("weir.service"), "{output:?}");
    // The threshold is in tenths of the exposure level, which is from 0 to 10.
    let mut analysis = Command::new("systemd-analyze");
    Weir::capture_output(analysis.args(["security", "--offline=true", "--threshold=15"]).arg(&file)).unwrap();
}
