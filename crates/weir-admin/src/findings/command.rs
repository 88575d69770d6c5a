//! Builds the rule that contains a finding, and the `weir quota set` command for it.

use std::net::IpAddr;

use weir_meter::{ClientPattern, FindingKind, UNIDENTIFIED_USER};
use weir_quota::{ANONYMOUS, Change, Entity, Key, Name, Scope};

use crate::api::Quota;

/// Returns the rule that contains a finding, and a warning if it is likely to limit other clients too.
pub(super) fn build_change(
    client: &ClientPattern,
    address: Option<IpAddr>,
    kind: FindingKind,
    (key, value): (Key, f32),
) -> (Quota, Option<&'static str>) {
    // No rule can name a placeholder such as `<unresolved>`, or the empty client.id.
    let user = Some(&*client.user).filter(|user| !user.starts_with('<') && *user != "*");
    let client_id = Some(&*client.client_id).filter(|id| !["", "*"].contains(id) && client.user != UNIDENTIFIED_USER);
    let has_login = user.is_some_and(|user| user != ANONYMOUS);
    let is_reconnecting = matches!(kind, FindingKind::ReconnectLoop | FindingKind::ProducerPerMessage);
    let build_quota =
        |entity, key, value| Change { scope: Some(Scope::Cluster), ..Change::new(entity, key, Some(value)) }.into();
    let (client_id, warning) = match (client_id.map(Name::from_glob), address) {
        (Some(pattern @ Name::Pattern(_)), _) => (pattern, Some("Every matching client.id shares this limit.")),
        (Some(name), _) => (name, None),
        (None, _) if has_login => (Name::Absent, Some("Every client of this user shares this limit.")),
        (None, Some(address)) if is_reconnecting => {
            let entity = Entity { ip: Name::from_glob(&address.to_string()), ..Entity::default() };
            let warning = "Every client at this address shares this limit.";
            return (build_quota(entity, Key::ConnectionCreationRate, 1.0), Some(warning));
        }
        (None, _) => (Name::Default, Some("No rule can name this client, so each client.id gets this limit.")),
    };
    let entity = Entity { user: user.map_or(Name::Absent, Name::from_glob), client_id, ..Entity::default() };
    (build_quota(entity, key, (f64::from(value) * 1000.0).round() / 1000.0), warning)
}

pub(super) fn format_command(Quota { user, client_id, ip, key, value, .. }: &Quota) -> String {
    let names = [("user", user), ("client-id", client_id), ("ip", ip)].into_iter();
    let options = String::from_iter(names.filter_map(|(option, name)| Some(format_option(option, name.as_ref()?))));
    format!("weir quota set{options} --scope cluster {key}={}", value.unwrap_or_default())
}

/// `name` has no control characters, so the quoted text is the same in every shell.
fn format_option(option: &str, name: &str) -> String {
    let separator = if name.starts_with('-') { '=' } else { ' ' };
    if name.chars().all(|character| character.is_ascii_alphanumeric() || "._-:/".contains(character)) {
        format!(" --{option}{separator}{name}")
    } else {
        format!(" --{option}{separator}'{}'", name.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn build_test_command(user: &str, client_id: &str, kind: FindingKind) -> String {
        let client = ClientPattern { user: user.into(), client_id: client_id.into() };
        format_command(&build_change(&client, Some([10, 0, 0, 1].into()), kind, (Key::RequestRate, 5.0)).0)
    }

    #[test]
    fn shell_passes_client_id_unchanged() {
        for client_id in
            ["app", "a b", "it's", "$(echo x)`echo y`;#!", "\"", "~", "--help", "a\\*b", "app-*", "<default>"]
        {
            let script = format!(
                "weir() {{ printf '%s\\n' \"$@\"; }}; {}",
                build_test_command("alice", client_id, FindingKind::TinyBatches)
            );
            let output = String::from_utf8(Command::new("sh").args(["-c", &script]).output().unwrap().stdout).unwrap();
            let argument = output
                .strip_prefix("quota\nset\n--user\nalice\n--client-id")
                .and_then(|rest| rest.strip_suffix("\n--scope\ncluster\nrequest_rate=5\n"))
                .unwrap_or_else(|| panic!("{output}"));
            assert_eq!(argument[1..].parse(), Ok(Name::from_glob(client_id)));
        }
    }

    #[test]
    fn command_selects_the_narrowest_entity_that_has_a_name() {
        use FindingKind::*;
        for (user, client_id, kind, expected) in [
            ("alice", "", TinyBatches, "--user alice --scope"),
            ("<unresolved>", "app", TinyBatches, "--client-id app --scope"),
            (ANONYMOUS, "*", ReconnectLoop, "--ip 10.0.0.1 --scope cluster connection_creation_rate=1"),
            (UNIDENTIFIED_USER, "10.0.0.1", ReconnectLoop, "--ip 10.0.0.1 --scope"),
            (ANONYMOUS, "", TinyBatches, "--user ANONYMOUS --client-id '<default>' --scope"),
        ] {
            let command = build_test_command(user, client_id, kind);
            assert!(command.starts_with(&format!("weir quota set {expected}")), "{command}");
        }
    }
}
