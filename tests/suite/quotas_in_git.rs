//! Quotas that are kept in a repository: included files, offline checks, differences and drift.

mod differences;
mod reloads;

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::Path;

use weir_tests::{Weir, create_temp_dir};

const UPSTREAM: &str = "upstream.bootstrap = ['kafka:9092']\n";

fn format_quota(client_id: &str, rate: &str) -> String {
    format!("[[quota]]\nclient_id = '{client_id}'\nproducer_byte_rate = {rate}\n")
}

/// Creates the parent directories.
fn write_file(path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

fn run_check(directory: &Path, options: &[&str]) -> Result<String, String> {
    let mut command = Weir::build_command();
    Weir::capture_output(command.args(["check", "--config", "weir.toml"]).args(options).current_dir(directory))
}

/// `main` follows the upstream in `weir.toml`.
fn check_files(main: &str, files: &[(&str, &str)]) -> Result<String, String> {
    let directory = create_temp_dir();
    write_file(directory.path().join("weir.toml"), format!("{UPSTREAM}{main}"));
    files.iter().for_each(|(name, text)| write_file(directory.path().join(name), text));
    run_check(directory.path(), &[])
}

fn list_included_files(report: &str) -> Vec<&str> {
    report.lines().filter_map(|line| line.strip_prefix("Included: ")).collect()
}

#[track_caller]
fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in:\n{text}");
}

#[test]
fn check_lists_included_files_in_order_with_origins() {
    let main = format!(
        "mode = 'shadow'\ninclude = ['teams/*/*', '*.toml', 'teams/a/q.yml', 'prod/*/q.yaml']\n{}",
        format_quota("m", "1")
    );
    let two_quotas = format_quota("b0", "1") + &format_quota("b1", "2");
    let files = [
        ("teams/b/q.toml", two_quotas.as_str()),
        ("teams/a/q.yml", "tenant:\n- {name: a, users: [alice]}\n"),
        ("teams/a/comments.yaml", "# No quotas yet.\n"),
        ("teams/a/empty.toml", ""),
        ("teams/a/marker.yaml", "---\n# No quotas yet.\n"),
        ("prod/x/q.yaml", ""),
        ("prod/y/q.yml", "invalid"),
        ("teams/README.md", "invalid"),
        ("z.toml", "tenant = [{ name = 'z', users = ['jose\u{301}'] }]"),
        ("forgotten.yaml", "invalid"),
    ];
    let ignored = ["q.toml~", "q.toml.bak", "#q.toml#", ".#q.toml", ".q.toml.swp", "CODEOWNERS", "old.toml/q.toml"];
    let ignored = ignored.map(|name| format!("teams/b/{name}"));
    let files = Vec::from_iter(files.into_iter().chain(ignored.iter().map(|name| (name.as_str(), "invalid"))));
    let report = check_files(&main, &files).unwrap();
    let expected = [
        "teams/a/comments.yaml",
        "teams/a/empty.toml",
        "teams/a/marker.yaml",
        "teams/a/q.yml",
        "teams/b/q.toml",
        "z.toml",
        "prod/x/q.yaml",
    ];
    assert_eq!(list_included_files(&report), expected);
    for expected in [
        "for client_id \"m\" (quota[0] in weir.toml)",
        "shadow producer_byte_rate of 2 B/s for client_id \"b1\" (quota[1] in teams/b/q.toml)",
        "Members of tenant \"a\" (tenant[0] in teams/a/q.yml)",
        "has a separate combining accent",
        "warning: \"forgotten.yaml\" is ignored",
        "warning: \"prod/y/q.yml\" is ignored",
    ] {
        assert_contains(&report, expected);
    }
}

#[test]
fn errors_name_files_and_entries() {
    let (quota, tenant) = (format_quota("x", "1"), "[[tenant]]\nname = 't'\nusers = ['u']\n");
    let [second_quota, invalid_rate] = ["1", "'10Mb'"].map(|rate| format_quota("y", "1") + &format_quota("x", rate));
    let duplicate = "duplicate rule: producer_byte_rate is already set for client_id \"x\" by";
    for (main, first, second, expected) in [
        ("", "", &*invalid_rate, "error: q/b.toml, line 6: quota[1].producer_byte_rate: ".into()),
        ("", &*quota, &second_quota, format!("quota[1] in q/b.toml: {duplicate} quota[0] in q/a.toml")),
        (&second_quota, &quota, "", format!("quota[0] in q/a.toml: {duplicate} quota[1] in weir.toml")),
        ("", &format!("{quota}mode = 'enforce'"), &quota, format!("in q/b.toml: {duplicate} quota[0] in q/a.toml")),
        ("", tenant, tenant, "named \"t\" (tenant[0] in q/a.toml) and (tenant[0] in q/b.toml)".into()),
        (tenant, "", &tenant.replace("'t'", "'s'"), "in weir.toml) and tenant \"s\" (tenant[0] in q/b.toml)".into()),
        (
            "",
            "mode = 'shadow'",
            "",
            "q/a.toml, line 1: mode: unknown field `mode`, expected `quota` or `tenant`".into(),
        ),
        ("", "```toml\n```", "", "Markdown code fence".into()),
        ("", "include = ['b.toml']", "", "q/a.toml, line 1: include: unknown field".into()),
        ("", "", &format!("{quota}[capacity]"), "q/b.toml, line 4: capacity: unknown field".into()),
    ] {
        let result =
            check_files(&format!("include = ['q/*.toml']\n{main}"), &[("q/a.toml", first), ("q/b.toml", second)]);
        assert_contains(&result.unwrap_err(), &expected);
    }
}

#[test]
fn pattern_without_usable_match_is_refused() {
    for (pattern, expected) in [
        ("missing/*.toml", "weir.toml: include: \"missing/*.toml\" matches no file"),
        ("q/*.yaml", "matches no file"),
        ("*.toml", "matches no file other than the main file"),
        ("q/b.toml", "cannot read q/b.toml"),
        ("q", "q is not a file"),
        ("q/**/*.toml", "line 2: include[1]: \"q/**/*.toml\" is not a path whose only wildcard"),
        ("q/*.{toml,yaml}", "only wildcard"),
    ] {
        let result = check_files(&format!("include = ['q/a.toml', '{pattern}']"), &[("q/a.toml", "")]);
        assert_contains(&result.unwrap_err(), expected);
    }
}

#[test]
fn unusual_files_are_read_or_refused_by_name() {
    let directory = create_temp_dir();
    let (root, quota_directory) = (directory.path(), directory.path().join("q"));
    write_file(root.join("weir.toml"), format!("{UPSTREAM}include = ['q/*.toml']"));
    write_file(quota_directory.join(OsStr::from_bytes(b"caf\xe9\n.toml")), format_quota("x", "1"));
    assert_eq!(list_included_files(&run_check(root, &[]).unwrap()).len(), 1);

    let escape_path = quota_directory.join("\x1b[31m.toml");
    write_file(&escape_path, r#""\u001b[2J" = 1"#);
    let message = run_check(root, &[]).unwrap_err();
    assert!(message.contains("[31m.toml, line 1") && !message.contains('\x1b'), "{message:?}");
    fs::remove_file(escape_path).unwrap();

    let path = quota_directory.join("a.toml");
    symlink("missing", &path).unwrap();
    assert_contains(&run_check(root, &[]).unwrap_err(), "cannot read q/a.toml");
    fs::remove_file(&path).unwrap();
    fs::File::create(&path).unwrap().set_len(64 << 20).unwrap();
    assert_contains(&run_check(root, &[]).unwrap_err(), "total size of the files exceeds the limit of 64 MiB");
    fs::remove_file(&path).unwrap();

    (1..2000).for_each(|index| fs::write(quota_directory.join(format!("{index}.toml")), "").unwrap());
    assert_eq!(list_included_files(&run_check(root, &[]).unwrap()).len(), 2000);
    fs::write(path, "").unwrap();
    assert_contains(&run_check(root, &[]).unwrap_err(), "number of files exceeds the limit of 2000");
}

#[test]
fn offline_check_needs_no_secret_and_finds_other_errors() {
    let directory = create_temp_dir();
    let check_settings = |settings: &str, options: &[&str]| {
        write_file(directory.path().join("weir.toml"), format!("{UPSTREAM}{settings}"));
        run_check(directory.path(), options)
    };
    for settings in [
        "upstream.login = { username = 'weir', password_file = 'absent' }",
        "upstream.tls = { ca_file = 'absent', cert_file = 'absent', password_file = 'absent' }",
        "listen.tls = { cert_file = 'absent', client_ca_file = 'absent' }",
        "admin.tls = { cert_file = 'absent', key_file = 'absent' }",
        "fleet = { url = 'rediss://store.invalid', password_file = 'absent', ca_file = 'absent' }",
        "fleet = { name = 'url-is-in-the-environment', ca_file = 'absent' }",
    ] {
        assert!(check_settings(settings, &[]).is_err(), "{settings}");
        assert_contains(&check_settings(settings, &["--offline"]).unwrap(), "certificates were not opened");
    }
    assert_contains(&check_settings("upstream.iam = {}", &["--offline"]).unwrap(), "The configuration is valid");
    for (settings, expected) in [
        ("fleet = { url = 'redis://store.invalid', ca_file = 'absent' }", "rediss://"),
        ("upstream.login = { password_file = 'absent' }", "needs username"),
        ("admin.tls = { key_file = 'absent' }", "needs cert_file"),
        (&format_quota("x", "'10Mb'"), "bits or bytes"),
    ] {
        assert_contains(&check_settings(settings, &["--offline"]).unwrap_err(), expected);
    }
}
