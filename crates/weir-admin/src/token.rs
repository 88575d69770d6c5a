//! The tokens that belong to one proxy: `WEIR_ADMIN_TOKEN` or else a file in the state directory, and
//! `WEIR_METRICS_TOKEN`.

use std::io;
use std::path::Path;
use std::{env, fs};

use data_encoding::HEXLOWER;
use weir_fs::{Durability, write_atomically};

const TOKEN_FILE_NAME: &str = "admin-token";

pub fn read_from_env() -> Option<String> {
    read_variable("WEIR_ADMIN_TOKEN")
}

pub fn read_metrics_token() -> Option<String> {
    read_variable("WEIR_METRICS_TOKEN")
}

fn read_variable(name: &str) -> Option<String> {
    Some(env::var(name).ok()?.trim().to_owned()).filter(|token| !token.is_empty())
}

pub fn read_token(state_dir: &Path) -> io::Result<String> {
    let token = read_from_env().map_or_else(|| fs::read_to_string(state_dir.join(TOKEN_FILE_NAME)), Ok)?;
    // Secrets read from files often have a trailing newline.
    Some(token.trim().to_owned()).filter(|token| !token.is_empty()).ok_or_else(|| io::ErrorKind::NotFound.into())
}

/// If there is no token, generates one and writes it to a file that only its owner can read.
pub fn read_or_create_token(state_dir: &Path) -> io::Result<String> {
    match read_token(state_dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let mut random_bytes = [0; 32];
            getrandom::fill(&mut random_bytes).map_err(io::Error::other)?;
            let token = HEXLOWER.encode(&random_bytes);
            write_atomically(state_dir, TOKEN_FILE_NAME, format!("{token}\n").as_bytes(), Durability::PageCache)?;
            Ok(token)
        }
        result => result,
    }
}
