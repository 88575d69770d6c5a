//! Principal resolution for IAM logins when the broker does not support CreateDelegationToken.

use weir_tests::{Client, Credentials, Listener, Msk, RawClient, Role, Sts, Weir, raw};

use crate::{
    REQUEST_TIMED_OUT, SASL_AUTHENTICATION_FAILED, build_produce, format_user_quota, get_charged_users,
    produce_and_get_user,
};

fn get_msk() -> &'static Msk {
    Msk::shared_without_delegation_tokens()
}

fn create_session() -> Credentials {
    get_msk().sts().assume_role(&Role::with_unique_name("tenant"), "session")
}

fn build_login_tokens(credentials: &Credentials) -> [(&'static str, String); 2] {
    let sts = get_msk().sts();
    [
        ("AWS_MSK_IAM", sts.sign_iam_payload(credentials, "localhost")),
        ("OAUTHBEARER", raw::build_oauth_message("", &sts.sign_iam_token(credentials))),
    ]
}

#[track_caller]
fn login_and_get_user(weir: &Weir, mut client: RawClient, (mechanism, token): &(&str, String)) -> String {
    let response = client.perform_login(mechanism, token);
    assert_eq!(response.error_code, 0, "{response:?}");
    produce_and_get_user(weir, &mut client, &get_msk().cluster().create_topic(&[1]))
}

#[test]
fn reauthentication_resolves_principal_once_per_key() {
    let caller = Role::with_unique_name("proxy");
    let config = format!("upstream.login.role_arn = '{}'\nidentity.ask_by_reauthentication = true", caller.arn());
    let weir = get_msk().proxy_builder(Listener::StrictIam, &config).start();
    for index in 0..2 {
        let credentials = create_session();
        let login = &build_login_tokens(&credentials)[index];
        for _ in 0..3 {
            assert_eq!(login_and_get_user(&weir, get_msk().connect_to_proxy(&weir), login), credentials.arn);
        }
        assert_eq!(get_msk().read_session_logins(&credentials.arn).len(), 3 + 1, "{}", login.0);
        assert!(!weir.read_log().contains(&credentials.access_key));
    }
    let proxy_credentials = get_msk().sts().assume_role(&caller, "weir");
    assert_eq!(
        login_and_get_user(&weir, get_msk().connect_to_proxy(&weir), &build_login_tokens(&proxy_credentials)[0]),
        proxy_credentials.arn
    );
}

#[test]
fn identity_map_matches_key_certificate_or_source() {
    let (mapped, unmapped) = (create_session(), create_session());
    let format_entry = |selector: &str, principal| format!("[[identity.map]]\n{selector}\nprincipal = '{principal}'\n");
    let config = [
        format!("listen.tls.client_ca_file = {:?}\n", get_msk().authority().ca_file()),
        format_entry(&format!("access_key = '{}'", mapped.access_key), "by-key"),
        format_entry("certificate = 'CN=carol'", "by-certificate"),
        format_entry("source = '127.0.0.0/8'", "by-source"),
    ];
    let weir = get_msk().proxy_builder(Listener::Iam, &config.concat()).start();
    for (credentials, name, user) in
        [(&mapped, "carol", "by-key"), (&unmapped, "carol", "by-certificate"), (&unmapped, "erin", "by-source")]
    {
        for login in build_login_tokens(credentials) {
            let client = RawClient::connect_tls(
                weir.bootstrap(),
                get_msk().authority(),
                Some(&get_msk().authority().issue_client_certificate(name)),
            );
            assert_eq!(login_and_get_user(&weir, client, &login), user);
        }
    }
}

#[test]
fn arn_rule_rejects_unresolved_logins() {
    let role = Role::with_unique_name("limited");
    let weir = get_msk().proxy_builder(Listener::Iam, &format_user_quota(&role.session_arn("app"), 1024)).start();
    let topic = get_msk().cluster().create_topic(&[1]);
    for client in Client::ALL {
        let produced = client
            .build_produce_job(weir.bootstrap(), &topic, "app")
            .with_tls(get_msk().authority())
            .with_iam(get_msk().sts(), &role, "app")
            .run_client();
        assert!(
            produced.session.login_failure.as_ref().is_some_and(|reason| reason.contains("identity.unresolved")),
            "{produced:?}"
        );
    }
    // A client that ignores the authentication error cannot produce.
    let (mut client, (mechanism, token)) =
        (get_msk().connect_to_proxy(&weir), &build_login_tokens(&create_session())[0]);
    assert_eq!(client.perform_login(mechanism, token).error_code, SASL_AUTHENTICATION_FAILED);
    assert!(client.try_call(&build_produce(&topic, "app", 0..1, 10), 12).is_err());
    assert_eq!(get_msk().cluster().get_log_bytes(&topic), 0);
    assert!(weir.read_log().contains("identity.unresolved"));
}

#[test]
fn unresolved_logins_share_default_quota_per_account() {
    let arn_rule = format!("identity.unresolved = 'share'\n{}", format_user_quota(&create_session().arn, 1 << 30));
    for config in ["", &arn_rule] {
        let weir = get_msk()
            .proxy_builder(Listener::Iam, &format!("{config}{}", format_user_quota("<default>", 1000)))
            .start();
        let write = build_produce(&get_msk().cluster().create_topic(&[1]), "app", 0..200, 1000).with_timeout_ms(500);
        let error_codes = [0, 1].map(|index| {
            let (mut client, (mechanism, token)) =
                (get_msk().connect_to_proxy(&weir), &build_login_tokens(&create_session())[index]);
            client.perform_login(mechanism, token);
            client.produce_and_get_error_code(&write)
        });

        assert_eq!(error_codes, [0, REQUEST_TIMED_OUT]);
        let user = format!("<unresolved>:{}", Sts::ACCOUNT);
        assert_eq!(get_charged_users(&weir, "raw"), [user.as_str()]);
        assert!(weir.read_log().lines().any(|line| line.contains("WARN") && line.contains(&user)));
    }
}

#[test]
fn duplicate_credential_field_cannot_spoof_principal() {
    let (caller, victim) = (create_session(), create_session());
    let map = format!("[[identity.map]]\naccess_key = '{}'\nprincipal = 'victim'", victim.access_key);
    let payload = build_login_tokens(&caller)[0].1.replacen(
        '{',
        &format!(r#"{{"x-amz-credential":"{}/x","#, victim.access_key),
        1,
    );
    assert_eq!(get_msk().connect_client(Listener::Iam).perform_login("AWS_MSK_IAM", &payload).error_code, 0);

    let weir = get_msk().proxy_builder(Listener::Iam, &map).start();
    assert_eq!(
        get_msk().connect_to_proxy(&weir).perform_login("AWS_MSK_IAM", &payload).error_code,
        SASL_AUTHENTICATION_FAILED
    );

    // If the broker supports CreateDelegationToken, the principal that it reports takes precedence.
    let weir = Msk::shared().proxy_builder(Listener::Iam, &map).start();
    let mut client = Msk::shared().connect_to_proxy(&weir);
    client.perform_login("AWS_MSK_IAM", &payload);
    assert_eq!(produce_and_get_user(&weir, &mut client, &Msk::shared().cluster().create_topic(&[1])), caller.arn);
}
