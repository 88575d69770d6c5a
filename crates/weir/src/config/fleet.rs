//! Converts the `[fleet]` section to a [`FleetStore`], with credentials that are loaded again for each connection.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, mpsc};
use std::time::{Duration, SystemTime};
use std::{io, thread};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use weir_auth::{AwsIdentityProvider, AwsSettings, CacheArn};
use weir_store::{FleetStore, PasswordSource};

use super::LoadMode;
use super::file::read_secret;
use super::sections::FleetSection;

/// How long the first connection waits for AWS credentials. Later connections never wait.
const FIRST_LOAD_TIMEOUT: Duration = Duration::from_secs(5);
/// Replaces a URL that only `WEIR__FLEET__URL` supplies, because it may hold a password. It suits all other settings.
const OFFLINE_URL: &str = "rediss://user@store.invalid";

pub(super) fn build_fleet_store(section: FleetSection, base_dir: &Path, load_mode: LoadMode) -> Result<FleetStore> {
    let FleetSection { url, name, password_file, ca_file, sentinel_primary, iam_cache_arn } = section;
    let password =
        password_file.map(|file| build_file_source(base_dir.join(file), load_mode).context("fleet.password_file"));
    let ca_pem = ca_file.map(|file| load_mode.read_secret(&base_dir.join(file)).context("fleet.ca_file"));
    let name = name.map_or("weir".into(), |name| name.0.0);
    let url = if url.is_empty() && load_mode == LoadMode::Offline { OFFLINE_URL } else { url.trim() };
    let mut store = FleetStore::new(url, &name, password.transpose()?, ca_pem.transpose()?.map(Into::into))?;
    if let Some(primary) = sentinel_primary {
        ensure!(iam_cache_arn.is_none(), "fleet.iam_cache_arn conflicts with fleet.sentinel_primary; remove one");
        ensure!(!primary.0.is_empty(), "fleet.sentinel_primary is empty; set the name in `sentinel monitor NAME`");
        store = store.with_sentinels(primary.0);
    }
    if let Some(arn) = iam_cache_arn {
        store = store.with_iam_login(|user| build_iam_source(arn.0, user.into()))?;
    }
    Ok(store)
}

/// The last password is kept while the file is missing or empty, as it may be during a rotation.
fn build_file_source(path: PathBuf, load_mode: LoadMode) -> Result<PasswordSource> {
    let last_password = Mutex::new(load_mode.read_secret(&path)?);
    Ok(Arc::new(move || {
        // Opening a named pipe again would block.
        let current = path.is_file().then(|| read_secret(&path).ok()).flatten().filter(|text| !text.is_empty());
        let mut last_password = last_password.lock();
        current.into_iter().for_each(|password| *last_password = password);
        Ok(last_password.clone())
    }))
}

/// Credentials are first loaded for the first connection, so `weir check` and a config reload never contact AWS.
fn build_iam_source(arn: CacheArn, user: String) -> PasswordSource {
    let settings = AwsSettings { region: arn.region.clone(), role_arn: None, session_name: None };
    let provider = LazyLock::new(move || spawn_refresh_thread(settings));
    Arc::new(move || {
        let identity = provider.as_ref().map_err(ToString::to_string)?.try_get_identity()?;
        Ok(arn.sign_token(&identity, &user, SystemTime::now())?)
    })
}

fn spawn_refresh_thread(settings: AwsSettings) -> io::Result<Arc<AwsIdentityProvider>> {
    let provider = Arc::new(AwsIdentityProvider::new(settings).without_arn_lookup());
    let (refreshed, (sender, first_load)) = (Arc::clone(&provider), mpsc::channel());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    thread::Builder::new().name("weir-fleet-iam".into()).spawn(move || {
        let report_first_load = async { sender.send(refreshed.wait_for_identity().await.is_ok()) };
        runtime.block_on(async { _ = tokio::join!(refreshed.run_refresh_loop(), report_first_load) });
    })?;
    _ = first_load.recv_timeout(FIRST_LOAD_TIMEOUT);
    Ok(provider)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn password_file_is_reread_and_last_password_outlives_it() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("password");
        fs::write(&path, "first\n").unwrap();
        let load_password = build_file_source(path.clone(), LoadMode::Full).unwrap();
        for (content, expected) in [("", "first"), ("second\r\n", "second")] {
            fs::write(&path, content).unwrap();
            assert_eq!(load_password().unwrap(), expected);
        }
        fs::remove_file(&path).unwrap();
        assert_eq!(load_password().unwrap(), "second");
    }
}
