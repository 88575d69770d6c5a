//! How a command finds the proxy on its host: from the config file, and from what the proxy saved in its state
//! directory. A container's health check and admin commands therefore need no arguments.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use weir_fs::{Durability, write_atomically};
use weir_proxy::AdminTls;

use super::addresses::ListenAddress;
use super::file::get_base_dir;
use super::sections::{AdminSection, deserialize_section};
use super::text::Text;
use super::{read_layers, resolve_state_dir, security};

const ADDRESS_FILE: &str = "admin-address";
/// The certificate that the admin port presents, in DER. It exists only with `admin.tls`.
const CERTIFICATE_FILE: &str = "admin-certificate";

pub struct AdminEndpoint {
    pub address: SocketAddr,
    pub state_dir: PathBuf,
    pub uses_tls: bool,
    /// The certificates that the proxy may present, in DER.
    pub certificates: Vec<Vec<u8>>,
}

/// The settings that locate a running proxy. Other keys are ignored, so that an error in them does not prevent
/// admin commands from running.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct EndpointDocument {
    state_dir: Option<PathBuf>,
    #[serde(deserialize_with = "deserialize_section")]
    listen: BootstrapListener,
    #[serde(deserialize_with = "deserialize_section")]
    admin: AdminSection,
}

impl super::file::Document for EndpointDocument {}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct BootstrapListener {
    bootstrap: Text<ListenAddress<19092>>,
}

impl AdminEndpoint {
    /// Without a config file or an override, uses the address that [`Self::save_address`] wrote.
    pub fn from_config_file(path: Option<&Path>) -> Result<Self> {
        let (_, EndpointDocument { state_dir, listen, admin }) = read_layers(path)?;
        let state_dir = resolve_state_dir(state_dir, listen.bootstrap.0.0, get_base_dir(path));
        let is_default_address = path.is_none() && admin.listen.0.0 == AdminSection::default().listen.0.0;
        let saved_address = fs::read_to_string(state_dir.join(ADDRESS_FILE)).ok().filter(|_| is_default_address);
        let key_pair = security::build_admin_key_pair(&admin, get_base_dir(path)).ok().flatten();
        let saved_certificate = fs::read(state_dir.join(CERTIFICATE_FILE)).ok();
        Ok(Self {
            address: saved_address.and_then(|address| address.parse().ok()).unwrap_or(admin.listen.0.0),
            uses_tls: admin.tls.is_some() || saved_certificate.is_some(),
            certificates: key_pair.iter().filter_map(AdminTls::read_certificate).chain(saved_certificate).collect(),
            state_dir,
        })
    }

    pub fn save_address(state_dir: &Path, address: SocketAddr) -> io::Result<()> {
        fs::write(state_dir.join(ADDRESS_FILE), address.to_string())
    }

    /// Writes nothing if `certificate` is already saved.
    pub fn save_certificate(state_dir: &Path, certificate: Option<Vec<u8>>) -> io::Result<()> {
        let path = state_dir.join(CERTIFICATE_FILE);
        match certificate {
            _ if fs::read(&path).ok() == certificate => Ok(()),
            Some(certificate) => write_atomically(state_dir, CERTIFICATE_FILE, &certificate, Durability::PageCache),
            None => fs::remove_file(path),
        }
    }
}
