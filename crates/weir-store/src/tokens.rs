//! Named tokens: `tokens.json` in the state directory and, in a fleet, a copy in the store. Neither holds a secret.
//!
//! A token is `weir.CLAIMS.RANDOM`. Its digest covers the claims, so a proxy that knows only digests can trust them.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io};

use data_encoding::{BASE64URL_NOPAD, HEXLOWER};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use weir_fs::{Durability, write_atomically};

use crate::fleet::TokenReplica;
use crate::token_log::{LogEntry, TokenLog, format_revocation_id};
use crate::{FleetError, FleetStore, LocalChange, StoreError, TokenClaims, TokenEvent, TokenRecord, TokenState};

const FILE_NAME: &str = "tokens.json";
const FORMAT_VERSION: usize = 1;
const TOKEN_PREFIX: &str = "weir.";
/// Includes revoked tokens, and expired ones until they are pruned.
const MAX_TOKENS: usize = 10_000;

pub struct TokenStore {
    state_dir: PathBuf,
    /// Never locked during I/O, so that authentication does not wait for the disk or the store.
    log: Mutex<Arc<TokenLog>>,
    writer: Mutex<Writer>,
    is_first_sync_pending: AtomicBool,
}

struct Writer {
    replica: Option<TokenReplica>,
    has_unsaved_entries: bool,
}

#[derive(Serialize, Deserialize)]
struct TokenFile<T> {
    version: usize,
    entries: T,
}

#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    #[error("an active token is already named {0:?}; revoke it first, or choose another name")]
    DuplicateName(String),
    #[error(
        "{0} tokens exist, which is the limit. A token counts, even if it is revoked, until 30 days after it expires"
    )]
    LimitReached(usize),
    #[error("this proxy's store user may not manage tokens; use a proxy that may write quotas")]
    Restricted,
    #[error("cannot use the fleet's store: {0}")]
    Fleet(FleetError),
    #[error("cannot write {FILE_NAME} in the state directory, so no token was created: {0}")]
    Unsaved(io::Error),
    #[error(
        "the token is revoked only until this proxy restarts, so repeat the command. Cannot write {FILE_NAME}: {0}"
    )]
    UnsavedRevocation(io::Error),
    #[error("cannot generate a token: {0}")]
    Random(getrandom::Error),
}

impl TokenStore {
    /// A damaged file is an error, because ignoring it would lose revocations.
    pub fn open_in_directory(state_dir: &Path, fleet: Option<&FleetStore>) -> Result<Self, StoreError> {
        let path = state_dir.join(FILE_NAME);
        let corrupt_error = |error: &dyn ToString| StoreError::Corrupt(path.clone(), error.to_string());
        let log = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => TokenLog::default(),
            result => {
                let json = result.map_err(|error| corrupt_error(&error))?;
                let file: TokenFile<serde_json::Value> =
                    serde_json::from_slice(&json).map_err(|error| corrupt_error(&error))?;
                if file.version > FORMAT_VERSION {
                    return Err(StoreError::UnsupportedSchema(path, file.version));
                }
                serde_json::from_value(file.entries).map_err(|error| corrupt_error(&error))?
            }
        };
        Ok(Self {
            state_dir: state_dir.into(),
            log: Arc::new(log).into(),
            writer: Writer { replica: fleet.map(TokenReplica::new), has_unsaved_entries: false }.into(),
            is_first_sync_pending: fleet.is_some().into(),
        })
    }

    /// True until the first attempt to read the revocations that the fleet made while this proxy was stopped.
    pub fn is_first_sync_pending(&self) -> bool {
        self.is_first_sync_pending.load(Ordering::Acquire)
    }

    /// Returns the claims, the state and the expiry of `token`, if it was ever created. Does no I/O.
    pub fn verify_token(&self, token: &str, now: Timestamp) -> Option<(TokenClaims, TokenState, Option<i64>)> {
        let (state, expires_at) = self.get_log().find_state(&compute_digest(token), now)?;
        let (encoded_claims, _) = token.strip_prefix(TOKEN_PREFIX)?.split_once('.')?;
        let (name, role, tenant) =
            serde_json::from_slice(&BASE64URL_NOPAD.decode(encoded_claims.as_bytes()).ok()?).ok()?;
        Some((TokenClaims { name, role, tenant }, state, expires_at))
    }

    /// Imports the fleet's creations and revocations, and restores those that the store lacks.
    pub fn sync_with_fleet(&self, now: Timestamp) -> Result<(), FleetError> {
        let result = self.sync_entries(&mut self.writer.lock(), now);
        self.is_first_sync_pending.store(false, Ordering::Release);
        result
    }

    /// Lists the tokens, oldest first. If the fleet's store is unavailable, the list is this proxy's copy.
    pub fn list_tokens(&self, now: Timestamp) -> Result<Vec<TokenRecord>, TokenError> {
        let mut writer = self.writer.lock();
        _ = self.sync_entries(&mut writer, now);
        if writer.replica.as_ref().is_some_and(TokenReplica::is_restricted) {
            return Err(TokenError::Restricted);
        }
        let mut records = self.get_log().list_records(now);
        records.sort_by_key(|record| record.creation.at);
        Ok(records)
    }

    /// Stores and returns a new token. `tenant_limit` is the number of tokens that its tenant may have.
    pub fn create_token(
        &self,
        creation: TokenEvent,
        expires_at: Option<i64>,
        tenant_limit: Option<usize>,
        now: Timestamp,
    ) -> Result<String, TokenError> {
        let mut writer = self.writer.lock();
        self.sync_entries(&mut writer, now)?;
        let mut log = TokenLog::clone(&self.get_log());
        log.merge_entries(TokenLog::default(), now);
        check_limits(&log.list_records(now), &creation.claims, tenant_limit)?;
        let token = generate_token(&creation.claims).map_err(TokenError::Random)?;
        let added = TokenLog([(compute_digest(&token), LogEntry { expires_at, event: Some(creation) })].into());
        match &mut writer.replica {
            Some(replica) => replica.write_entries(&added, &[], now)?,
            None => {
                log.merge_entries(added.clone(), now);
                self.save_log(&log).map_err(TokenError::Unsaved)?;
            }
        }
        self.import_entries(added, &mut writer.has_unsaved_entries, now);
        _ = self.save_entries(&mut writer);
        Ok(token)
    }

    /// Revokes `records` on this proxy, whether or not the disk and the fleet's store are available.
    pub fn revoke_tokens(
        &self,
        records: &[TokenRecord],
        author: &str,
        now: Timestamp,
    ) -> Result<Option<LocalChange>, TokenError> {
        let entries = records.iter().map(|TokenRecord { digest, expires_at, creation, revocation, .. }| {
            let event = TokenEvent { claims: creation.claims.clone(), author: author.into(), at: now.as_second() };
            let event = revocation.clone().or(Some(event));
            (format_revocation_id(digest), LogEntry { expires_at: *expires_at, event })
        });
        let (added, writer) = (TokenLog(entries.collect()), &mut *self.writer.lock());
        self.import_entries(added.clone(), &mut writer.has_unsaved_entries, now);
        let save_result = self.save_entries(writer);
        match writer.replica.as_mut().map(|replica| replica.write_entries(&added, &[], now)) {
            Some(Ok(())) => Ok(None),
            fleet_result => {
                save_result.map_err(TokenError::UnsavedRevocation)?;
                Ok(fleet_result.and_then(Result::err).map(LocalChange::Unreplicated))
            }
        }
    }

    fn get_log(&self) -> Arc<TokenLog> {
        Arc::clone(&self.log.lock())
    }

    fn sync_entries(&self, writer: &mut Writer, now: Timestamp) -> Result<(), FleetError> {
        let Some(replica) = &mut writer.replica else { return Ok(()) };
        let import = |added| self.import_entries(added, &mut writer.has_unsaved_entries, now);
        let result = replica.exchange_entries(&self.get_log(), now, import);
        if let Err(cause) = self.save_entries(writer) {
            tracing::debug!(cause = cause.to_string(), "cannot save tokens");
        }
        result
    }

    fn import_entries(&self, added: TokenLog, has_unsaved_entries: &mut bool, now: Timestamp) {
        let previous = self.get_log();
        let mut log = TokenLog::clone(&previous);
        log.merge_entries(added, now);
        *has_unsaved_entries |= log != *previous;
        *self.log.lock() = log.into();
    }

    fn save_entries(&self, writer: &mut Writer) -> io::Result<()> {
        if writer.has_unsaved_entries {
            self.save_log(&self.get_log())?;
            writer.has_unsaved_entries = false;
        }
        Ok(())
    }

    fn save_log(&self, entries: &TokenLog) -> io::Result<()> {
        let json = serde_json::to_vec(&TokenFile { version: FORMAT_VERSION, entries })?;
        write_atomically(&self.state_dir, FILE_NAME, &json, Durability::Fsync)
    }
}

impl From<FleetError> for TokenError {
    fn from(error: FleetError) -> Self {
        if error.is_permission_denied() { Self::Restricted } else { Self::Fleet(error) }
    }
}

/// Names are unique per tenant, so that a tenant's admin can neither discover nor reserve the names of others.
fn check_limits(records: &[TokenRecord], claims: &TokenClaims, tenant_limit: Option<usize>) -> Result<(), TokenError> {
    let peers = Vec::from_iter(records.iter().filter(|record| record.creation.claims.tenant == claims.tenant));
    if peers.iter().any(|record| record.state == TokenState::Active && record.creation.claims.name == claims.name) {
        return Err(TokenError::DuplicateName(claims.name.clone()));
    }
    let exceeded_limit = tenant_limit.filter(|limit| peers.len() >= *limit);
    let exceeded_limit = exceeded_limit.or((records.len() >= MAX_TOKENS).then_some(MAX_TOKENS));
    exceeded_limit.map_or(Ok(()), |limit| Err(TokenError::LimitReached(limit)))
}

fn generate_token(TokenClaims { name, role, tenant }: &TokenClaims) -> Result<String, getrandom::Error> {
    let mut random_bytes = [0; 32];
    getrandom::fill(&mut random_bytes)?;
    let claims = serde_json::json!([name, role, tenant]).to_string();
    Ok(format!("{TOKEN_PREFIX}{}.{}", BASE64URL_NOPAD.encode(claims.as_bytes()), HEXLOWER.encode(&random_bytes)))
}

/// A token has 256 random bits, so it needs neither a salt nor a slow hash.
fn compute_digest(token: &str) -> String {
    HEXLOWER.encode(&Sha256::digest(token))
}

#[cfg(test)]
mod tests;
