use super::*;
use crate::Role;
use crate::fake_valkey::FakeValkey;

const FIXTURE: &str = include_str!("../../fixtures/tokens-1.json");
const FIXTURE_TOKEN: &str = "weir.WyJjaSIsIm9wZXJhdG9yIiwicGF5bWVudHMiXQ.00";
const NOW: Timestamp = Timestamp::UNIX_EPOCH;

fn build_event(name: &str, tenant: Option<&str>) -> TokenEvent {
    let claims = TokenClaims { name: name.into(), role: Role::Operator, tenant: tenant.map(Into::into) };
    TokenEvent { claims, author: "alice".into(), at: 1 }
}

fn open_file(json: &str) -> (tempfile::TempDir, Result<TokenStore, StoreError>) {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join(FILE_NAME), json).unwrap();
    let store = TokenStore::open_in_directory(dir.path(), None);
    (dir, store)
}

#[test]
fn file_format_matches_fixture() {
    let (dir, store) = open_file(FIXTURE);
    let (store, claims) = (store.unwrap(), build_event("ci", Some("payments")).claims);
    assert_eq!(store.verify_token(FIXTURE_TOKEN, NOW), Some((claims, TokenState::Active, None)));
    store.save_log(&store.get_log()).unwrap();
    assert_eq!(fs::read_to_string(dir.path().join(FILE_NAME)).unwrap(), FIXTURE);

    assert!(matches!(open_file(&FIXTURE[..50]).1, Err(StoreError::Corrupt(..))));
    assert!(matches!(open_file(r#"{"version":2,"entries":[]}"#).1, Err(StoreError::UnsupportedSchema(_, 2))));
}

#[test]
fn fleet_format_matches_golden_value() {
    let ((dir, _), valkey) = (open_file(FIXTURE), FakeValkey::start(""));
    TokenStore::open_in_directory(dir.path(), Some(&valkey.fleet)).unwrap().sync_with_fleet(NOW).unwrap();
    let (log, digest) = (valkey.format_log(), compute_digest(FIXTURE_TOKEN));
    let event = r#"{"at":1,"author":"alice","claims":{"name":"ci","role":"operator","tenant":"payments"}}"#;
    let expected_prefix = format!(
        "ZADD\tweir:v1:quota-token-ids\t0\t{digest}\nHSET\tweir:v1:token-events\t{digest}\t{event}\n\
         SET\tweir:v1:quota-token-revision\t"
    );
    assert!(log.starts_with(&expected_prefix), "{log}");
}

#[test]
fn token_with_altered_claims_is_unknown() {
    let (_dir, store) = open_file(FIXTURE);
    let altered_token = format!("weir.{}.00", BASE64URL_NOPAD.encode(br#"["ci","admin",null]"#));
    assert_eq!(store.unwrap().verify_token(&altered_token, NOW), None);
}

#[test]
fn names_are_unique_per_tenant_and_revoked_tokens_count_towards_limits() {
    let (_dir, store) = open_file(FIXTURE);
    let store = store.unwrap();
    let create_token = |name, tenant| store.create_token(build_event(name, Some(tenant)), None, Some(2), NOW);
    assert!(matches!(create_token("ci", "payments"), Err(TokenError::DuplicateName(_))));
    store.revoke_tokens(&store.list_tokens(NOW).unwrap(), "bob", NOW).unwrap();
    assert!(create_token("ci", "payments").is_ok() && create_token("ci", "search").is_ok());
    assert!(matches!(create_token("other", "payments"), Err(TokenError::LimitReached(2))));

    let records = vec![store.list_tokens(NOW).unwrap().remove(0); MAX_TOKENS];
    let check_count = |count| check_limits(&records[..count], &build_event("new", None).claims, None).is_ok();
    assert_eq!([MAX_TOKENS - 1, MAX_TOKENS].map(check_count), [true, false]);
}

#[test]
fn unwritable_directory_refuses_creation_but_not_revocation() {
    let (dir, store) = open_file(FIXTURE);
    let store = store.unwrap();
    fs::remove_dir_all(&dir).unwrap();
    assert!(matches!(store.create_token(build_event("new", None), None, None, NOW), Err(TokenError::Unsaved(_))));
    let records = store.list_tokens(NOW).unwrap();
    assert!(matches!(store.revoke_tokens(&records, "bob", NOW), Err(TokenError::UnsavedRevocation(_))));
    assert_eq!((records.len(), store.verify_token(FIXTURE_TOKEN, NOW).unwrap().1), (1, TokenState::Revoked));

    fs::create_dir(&dir).unwrap();
    store.revoke_tokens(&records, "bob", NOW).unwrap();
    assert_eq!(
        TokenStore::open_in_directory(dir.path(), None).unwrap().verify_token(FIXTURE_TOKEN, NOW).unwrap().1,
        TokenState::Revoked
    );
}
