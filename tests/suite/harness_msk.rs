//! Tests of the mock MSK cluster and of the drivers' authentication, without a proxy.

use std::time::Duration;

use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, SaslAuthenticateResponse};
use weir_tests::{
    AclOperation, CertificateAuthority, Client, Listener, Msk, ProduceJob, RawClient, Role, ScramMechanism, Topic,
    Weir, generate_unique_name, now_ms, raw, wait_until,
};

use crate::{SASL_AUTHENTICATION_FAILED, TOPIC_AUTHORIZATION_FAILED, build_produce};

#[test]
fn clients_authenticate_with_aws_libraries() {
    let msk = Msk::shared();
    let (sts, role) = (msk.sts(), Role::with_unique_name("writer"));
    let topic = msk.cluster().create_topic(&[1]);
    let build_job = |client| build_producer(client, msk, Listener::StrictIam, &topic).max_records(3);
    for (job, session, mechanism) in [
        (build_job(Client::Java).with_iam(sts, &role, "java"), "java", "AWS_MSK_IAM"),
        (build_job(Client::Java).with_iam_oauth(sts, &role, "oauth"), "oauth", "OAUTHBEARER"),
        (build_job(Client::Librdkafka).with_iam(sts, &role, "python"), "python", "OAUTHBEARER"),
    ] {
        let arn = role.session_arn(session);
        msk.add_allow_acl(&format!("IAM:{arn}"), AclOperation::Write, &topic);
        let produced = job.with_blocking_sends().run_client();
        assert_eq!(produced.acked.len(), 3, "{session}: {produced:?}");
        let logins = msk.read_session_logins(&arn);
        assert!(logins.iter().all(|login| login.is_accepted() && login.mechanism == mechanism), "{logins:?}");
        assert!(
            sts.list_issued_credentials(&arn).iter().any(|keys| keys.access_key == logins[0].access_key),
            "{logins:?}"
        );
    }

    msk.add_allow_acl("User:*", AclOperation::Read, &topic);
    for client in Client::ALL {
        let job = client.build_consume_job(msk.bootstrap(Listener::Iam), &topic, "reader").with_tls(msk.authority());
        let consumed =
            job.with_iam(sts, &role, "reader").group(&generate_unique_name("group")).max_records(3).run_client();
        assert_eq!(consumed.sequences["app"].len(), 3, "{client:?}: {consumed:?}");
    }
}

#[test]
fn clients_authenticate_with_sasl_and_mtls() {
    let msk = Msk::shared();
    let special_user = Msk::USERS[2];
    let carol = msk.authority().issue_client_certificate("carol");
    for client in Client::ALL {
        let topic = msk.cluster().create_topic(&[1]);
        for name in ["alice", "bob", special_user, "dave", "CN=carol"] {
            msk.add_allow_acl(&format!("User:{name}"), AclOperation::Write, &topic);
        }
        let tls = build_producer(client, msk, Listener::SaslSsl, &topic);
        let plaintext = client.build_produce_job(msk.bootstrap(Listener::SaslPlaintext), &topic, "app");
        let jobs = [
            tls.clone().with_sasl_plain("alice", &Msk::get_password("alice")),
            tls.with_sasl_scram(ScramMechanism::Sha512, special_user, &Msk::get_password(special_user)),
            plaintext.clone().with_sasl_scram(ScramMechanism::Sha256, "bob", &Msk::get_password("bob")),
            plaintext.with_unsecured_oauth("dave"),
            build_producer(client, msk, Listener::Ssl, &topic).with_client_certificate(&carol),
        ];
        for (index, job) in jobs.into_iter().enumerate() {
            let produced = job.max_records(1).run_client();
            assert_eq!(produced.acked.len(), 1, "{client:?} {index}: {produced:?}");
        }
    }
}

#[test]
fn drivers_report_broker_login_error() {
    let msk = Msk::shared();
    let (topic, expired) = (msk.cluster().create_topic(&[1]), Role::with_unique_name("expired"));
    for client in Client::ALL {
        let produced =
            build_producer(client, msk, Listener::SaslSsl, &topic).with_sasl_plain("alice", "wrong").run_client();
        assert!(
            produced.session.login_failure.is_some_and(|failure| failure.contains("Invalid username or password")),
            "{client:?}"
        );

        let job =
            client.build_consume_job(msk.bootstrap(Listener::SaslSsl), &topic, "reader").with_tls(msk.authority());
        let consumed = job.with_sasl_scram(ScramMechanism::Sha256, "alice", "wrong").run_client();
        assert!(
            consumed.session.login_failure.is_some_and(|failure| failure.contains("invalid credentials")),
            "{client:?}"
        );
    }
    msk.sts().set_lifetime(&expired, Duration::ZERO);
    let produced =
        build_producer(Client::Java, msk, Listener::Iam, &topic).with_iam(msk.sts(), &expired, "late").run_client();
    assert!(
        produced.session.login_failure.as_ref().is_some_and(|failure| failure.ends_with("]: Access denied")),
        "{produced:?}"
    );
}

#[test]
fn iam_login_verifies_secret_and_session_token() {
    let msk = Msk::shared();
    let (sts, role) = (msk.sts(), Role::with_unique_name("raw"));
    let credentials = sts.assume_role(&role, "a+b=c,d@e");
    let (mut wrong_secret, mut wrong_token) = (credentials.clone(), credentials.clone());
    wrong_secret.secret_key.push('x');
    wrong_token.session_token.push('x');
    let build_login_tokens = |keys| {
        [
            ("AWS_MSK_IAM", sts.sign_iam_payload(keys, "localhost")),
            ("OAUTHBEARER", raw::build_oauth_message("", &sts.sign_iam_token(keys))),
        ]
    };

    for (mechanism, message) in build_login_tokens(&credentials) {
        let mut client = msk.connect_client(Listener::Iam);
        let reply = client.perform_login(mechanism, message);
        assert!(reply.error_code == 0 && reply.session_lifetime_ms > 3_000_000, "{reply:?}");
        assert_eq!(client.try_get_principal().unwrap(), format!("IAM:{}", role.session_arn("a+b=c,d@e")));
    }
    for (mechanism, message) in [&wrong_secret, &wrong_token].into_iter().flat_map(build_login_tokens) {
        assert_login_rejected(msk.connect_client(Listener::Iam).perform_login(mechanism, message), "Access denied");
    }
    for (mechanism, message) in [("AWS_MSK_IAM", "{".to_owned()), ("OAUTHBEARER", raw::build_oauth_message("", "x"))] {
        assert_login_rejected(
            msk.connect_client(Listener::Iam).perform_login(mechanism, message),
            "Invalid authentication payload",
        );
    }
    let accepted: Vec<_> = msk.read_session_logins(&credentials.arn).iter().map(|login| login.is_accepted()).collect();
    assert_eq!(accepted, [true, true, false, false, false, false]);
}

#[test]
fn only_strict_listener_verifies_signed_host() {
    let msk = Msk::shared();
    let payload =
        msk.sts().sign_iam_payload(&msk.sts().assume_role(&Role::with_unique_name("raw"), "host"), "proxy.test");
    assert_eq!(msk.connect_client(Listener::Iam).perform_login("AWS_MSK_IAM", &payload).error_code, 0);
    assert_login_rejected(
        msk.connect_client(Listener::StrictIam).perform_login("AWS_MSK_IAM", &payload),
        "Hostname verification failed",
    );
}

#[test]
fn expired_credentials_end_session_and_fail_login() {
    let msk = Msk::shared();
    let (sts, role) = (msk.sts(), Role::with_unique_name("brief"));
    sts.set_lifetime(&role, Duration::from_secs(10));
    let credentials = sts.assume_role(&role, "brief");
    let payload = sts.sign_iam_payload(&credentials, "localhost");
    let mut client = msk.connect_client(Listener::Iam);
    let reply = client.perform_login("AWS_MSK_IAM", &payload);
    assert!((1..=10_000).contains(&reply.session_lifetime_ms), "{reply:?}");

    wait_until("the credentials to expire", || now_ms() > credentials.expires_ms + 100);
    assert!(client.try_call(&ApiVersionsRequest::default(), 0).is_err());
    assert_login_rejected(msk.connect_client(Listener::Iam).perform_login("AWS_MSK_IAM", &payload), "Access denied");
}

#[test]
fn clients_survive_credential_refresh() {
    let msk = Msk::shared();
    let (sts, role) = (msk.sts(), Role::with_unique_name("refreshed"));
    sts.set_lifetime(&role, Duration::from_secs(15));
    let topic = msk.cluster().create_topic(&[1]);
    let runs = Client::ALL.map(|client| {
        let session = format!("{client:?}");
        let job = build_producer(client, msk, Listener::Iam, &topic).with_iam(sts, &role, &session);
        (role.session_arn(&session), job.rate(10).max_records(220).spawn_client())
    });
    for (arn, mut run) in runs {
        let produced = run.wait_for_report();
        assert_eq!((produced.acked.len(), &produced.session.login_failure), (220, &None), "{arn}: {produced:?}");
        let (issued, logins) = (sts.list_issued_credentials(&arn), msk.read_session_logins(&arn));
        assert!(issued.len() > 1 && logins.last().unwrap().access_key != issued[0].access_key, "{logins:?}");
    }
}

#[test]
fn reauthentication_requires_same_principal() {
    let msk = Msk::shared_with_short_sessions();
    let (sts, role) = (msk.sts(), Role::with_unique_name("renewed"));
    let lifetime_ms = Msk::SHORT_SESSION_LIFETIME.as_millis() as i64;
    for listener in [Listener::SaslSsl, Listener::SaslPlaintext] {
        assert_eq!(
            msk.connect_client(listener).login_plain("bob", &Msk::get_password("bob")).session_lifetime_ms,
            lifetime_ms
        );
    }

    let [old, new] = ["old", "new"].map(|session| sts.assume_role(&role, session));
    let [first, second] = [&old, &new].map(|keys| sts.sign_iam_payload(keys, "localhost"));
    let mut client = msk.connect_client(Listener::Iam);
    assert_eq!(client.perform_login("AWS_MSK_IAM", first).session_lifetime_ms, lifetime_ms);
    let error_message = client.perform_login("AWS_MSK_IAM", second).error_message.unwrap();
    assert!(error_message.ends_with(&format!("from IAM.{}: IAM.{}", old.arn, new.arn)), "{error_message}");

    let topic = msk.cluster().create_topic(&[1]);
    let job = build_producer(Client::Java, msk, Listener::Iam, &topic).with_iam(sts, &role, "java");
    let produced = job.rate(10).max_records(120).run_client();
    assert_eq!((produced.acked.len(), produced.session.failed_reauthentications), (120, Some(0)), "{produced:?}");
    assert!(
        produced.session.reauthentications >= Some(1) && produced.session.connections_closed.is_some(),
        "{produced:?}"
    );
}

#[test]
fn create_delegation_token_can_be_hidden() {
    for (msk, is_advertised) in [(Msk::shared(), true), (Msk::shared_without_delegation_tokens(), false)] {
        let mut client = msk.connect_client(Listener::SaslSsl);
        assert_eq!(client.login_plain("alice", &Msk::get_password("alice")).error_code, 0);
        let apis = client.call_api(&ApiVersionsRequest::default(), 0).body.api_keys;
        assert_eq!(apis.iter().any(|api| api.api_key == ApiKey::CreateDelegationToken as i16), is_advertised);
        assert_eq!(client.try_get_principal().ok(), is_advertised.then(|| "User:alice".to_owned()));
    }
}

#[test]
fn acls_apply_after_either_handshake_version() {
    let msk = Msk::shared();
    let special_user = Msk::USERS[2];
    let mut old = msk.connect_client(Listener::SaslPlaintext);
    assert_eq!(old.send_sasl_handshake("PLAIN", 0).error_code, 0);
    old.try_send_raw_token(raw::build_plain_message("", special_user, &Msk::get_password(special_user))).unwrap();
    assert_eq!(old.try_get_principal().unwrap(), format!("User:{special_user}"));
    let mut new = msk.connect_client(Listener::SaslSsl);
    new.perform_login("OAUTHBEARER", raw::build_oauth_message("", &raw::build_unsecured_jwt("dave")));

    let topic = msk.cluster().create_topic(&[1]);
    let request = build_produce(&topic, "raw", 0..1, 100);
    let mut get_error_codes = || [old.produce_and_get_error_code(&request), new.produce_and_get_error_code(&request)];
    assert_eq!(get_error_codes(), [0, 0]);
    msk.add_allow_acl("User:dave", AclOperation::All, &topic);
    assert_eq!(get_error_codes(), [TOPIC_AUTHORIZATION_FAILED, 0]);
    msk.add_deny_acl("User:dave", AclOperation::Write, &topic);
    assert_eq!(get_error_codes(), [TOPIC_AUTHORIZATION_FAILED; 2]);
}

#[test]
fn certificates_are_verified_and_keep_subject_order() {
    let msk = Msk::shared();
    let (address, authority) = (msk.address(Listener::Ssl, 1), msk.authority());
    let subject = [("DC", "com"), ("DC", "example"), ("O", "Acme, Inc"), ("OU", "a"), ("OU", "b"), ("CN", "carol")];
    let mut client =
        RawClient::connect_tls(address, authority, Some(&authority.issue_client_certificate_with_subject(&subject)));
    assert_eq!(client.try_get_principal().unwrap(), r"User:CN=carol,OU=b,OU=a,O=Acme\, Inc,DC=example,DC=com");
    assert!(client.peer_certificate().is_some());
    assert_eq!(msk.connect_client(Listener::Ssl).try_get_principal().unwrap(), "User:ANONYMOUS");

    let untrusted_authority = CertificateAuthority::generate();
    assert!(RawClient::try_connect_tls(address, "localhost", &untrusted_authority, None).is_err());
    assert!(RawClient::try_connect_tls(address, "127.0.0.1", authority, None).is_err());
    let forged = RawClient::try_connect_tls(
        address,
        "localhost",
        authority,
        Some(&untrusted_authority.issue_client_certificate("carol")),
    );
    assert!(forged.and_then(|mut client| client.try_get_principal()).is_err());
}

#[test]
fn multi_broker_cluster_accepts_logins_and_hostnames() {
    let msk = Msk::builder().brokers(&[1, 2]).start_cluster();
    let topic = msk.cluster().create_topic(&[1, 2]);
    let job = build_producer(Client::Librdkafka, &msk, Listener::SaslSsl, &topic).partitions(0..2).max_records(2);
    assert_eq!(
        job.with_sasl_scram(ScramMechanism::Sha512, "bob", &Msk::get_password("bob")).run_client().acked.len(),
        2
    );

    let upstream = format!("localhost:{}", msk.cluster().bootstrap().port());
    let weir = Weir::builder(&[upstream]).envs(msk.sts().env()).start();
    assert_eq!(
        Client::Java.build_consume_job(weir.bootstrap(), &topic, "reader").max_records(2).run_client().records,
        2
    );
}

fn build_producer(client: Client, msk: &Msk, listener: Listener, topic: &Topic) -> ProduceJob {
    client.build_produce_job(msk.bootstrap(listener), topic, "app").with_tls(msk.authority())
}

#[track_caller]
fn assert_login_rejected(reply: SaslAuthenticateResponse, reason: &str) {
    let message = reply.error_message.as_deref().unwrap_or_default();
    assert_eq!(reply.error_code, SASL_AUTHENTICATION_FAILED, "{reply:?}");
    assert!(message.starts_with('[') && message.ends_with(&format!("]: {reason}")), "{message}");
}
