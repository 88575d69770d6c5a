//! Reloads of included files, and the second read of a file that may be truncated.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown, symlink};

use weir_tests::{Cluster, Weir, create_temp_dir, wait_until};

use super::{assert_contains, format_quota, write_file};
use crate::live_reload::apply_and_wait_for_reload;

fn list_rules(weir: &Weir) -> String {
    weir.run_cli(&["quota", "list"]).unwrap()
}

/// Updates a directory as the kubelet updates a ConfigMap volume: each file is a symlink through `..data`.
#[test]
fn added_changed_and_removed_files_are_reloaded() {
    let volume = create_temp_dir();
    let directory = volume.path().join("quotas");
    let publish_files = |version: &str, files: &[(&str, &str)]| {
        files.iter().for_each(|(name, text)| write_file(directory.join(version).join(name), text));
        symlink(version, directory.join("..data_tmp")).unwrap();
        fs::rename(directory.join("..data_tmp"), directory.join("..data")).unwrap();
        for (name, _) in files.iter().filter(|(name, _)| !directory.join(name).is_symlink()) {
            symlink(format!("..data/{name}"), directory.join(name)).unwrap();
        }
    };
    let [orders, search] = [format_quota("orders", "1024"), format_quota("search", "2048")];
    publish_files("..1", &[("a.toml", &orders)]);
    let weir = Weir::start(Cluster::shared(), &format!("include = [{:?}]", directory.join("*")));
    let describe_origin = |name, entry| format!("({}, {entry})", directory.join(name).display());
    assert_contains(
        &list_rules(&weir),
        &format!("1 KiB/s for client_id \"orders\" {}", describe_origin("a.toml", "quota[0]")),
    );

    let team = "tenant: [{name: t, users: [u], weight: 2}]\nquota: [{user: <default>, request_rate: 9}]";
    let files = [("a.toml", &*(search.clone() + &orders)), ("b.yaml", team), ("c.toml", "")];
    apply_and_wait_for_reload(&weir, "loaded", || publish_files("..2", &files));
    let explanation = weir.run_cli(&["explain", "--user", "u", "--client-id", "orders"]).unwrap();
    assert_contains(&explanation, &describe_origin("a.toml", "quota[1]"));
    assert_contains(&explanation, &describe_origin("b.yaml", "tenant[0]"));
    assert_contains(
        &weir.run_cli(&["quota", "remove", "--client-id", "orders"]).unwrap_err(),
        "a.toml; remove it there",
    );

    // The file of a rule for all users may have the name of another team.
    let token = weir.run_cli(&["token", "create", "--name", "t", "--role", "viewer", "--tenant", "t"]).unwrap();
    let mut command = Weir::build_command();
    command.args(["quota", "list", "--admin", &weir.admin_address().to_string()]).env("WEIR_ADMIN_TOKEN", token.trim());
    assert_contains(&Weir::capture_output(&mut command).unwrap(), "(an included file)");

    // `chown` changes neither the mode nor the modification time, but can make a file readable.
    let owner = fs::metadata(directory.join("c.toml")).unwrap().uid();
    apply_and_wait_for_reload(&weir, "loaded", || chown(directory.join("c.toml"), Some(owner), None).unwrap());
    apply_and_wait_for_reload(&weir, "loaded", || fs::remove_file(directory.join("c.toml")).unwrap());
    let rules = list_rules(&weir);
    apply_and_wait_for_reload(&weir, "refused", || fs::rename(&directory, volume.path().join("gone")).unwrap());
    assert_eq!(list_rules(&weir), rules);
    assert_contains(&weir.read_log(), "matches no file");
    apply_and_wait_for_reload(&weir, "loaded", || fs::rename(volume.path().join("gone"), &directory).unwrap());
    assert!(!weir.read_log().contains("need a restart"));
}

#[test]
fn file_of_new_pattern_is_watched_after_failed_reload() {
    let weir = Weir::start(Cluster::shared(), "");
    apply_and_wait_for_reload(&weir, "refused", || {
        fs::write(weir.config_file(), weir.render_config("include = ['quotas/*.toml']")).unwrap()
    });
    let path = weir.config_file().with_file_name("quotas/a.toml");
    apply_and_wait_for_reload(&weir, "loaded", || write_file(path, format_quota("orders", "1024")));
    assert_contains(&list_rules(&weir), "orders");
    assert!(!weir.read_log().contains("need a restart"));
}

#[test]
fn truncated_number_applies_only_after_second_read() {
    let (directory, quota) = (create_temp_dir(), format_quota("orders", "10485760"));
    let path = directory.path().join("orders.toml");
    write_file(&path, &quota);
    let weir = Weir::start(Cluster::shared(), &format!("include = [{path:?}]"));
    let truncate_file = || write_file(&path, quota.strip_suffix("485760\n").unwrap());

    apply_and_wait_for_reload(&weir, "deferred", truncate_file);
    apply_and_wait_for_reload(&weir, "loaded", || {
        assert_contains(&list_rules(&weir), "of 10 MiB/s");
        write_file(&path, &quota);
    });
    assert_contains(&list_rules(&weir), "of 10 MiB/s");
    assert_contains(&weir.read_log(), "which was 10 MiB/s");

    apply_and_wait_for_reload(&weir, "deferred", truncate_file);
    wait_until("the deliberate change to apply", || list_rules(&weir).contains("of 10 B/s"));
}
