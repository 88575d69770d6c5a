//! A cache of downloads and build outputs, outside the source tree and keyed by a hash of the inputs.

use std::env;
use std::fs::{self, File};
use std::hash::Hasher;
use std::path::{Path, PathBuf};

use siphasher::sip::SipHasher;

/// Returns the directory that `build` populates for `inputs`. A file lock ensures that only one process builds it, and
/// an interrupted build restarts in an empty directory.
pub(crate) fn get_or_build(name: &str, inputs: &[Vec<u8>], build: impl FnOnce(&Path)) -> PathBuf {
    let mut hasher = SipHasher::new();
    for input in inputs {
        hasher.write_usize(input.len());
        hasher.write(input);
    }
    let root = get_cache_root();
    let dir = root.join(format!("{name}-{:016x}", hasher.finish()));
    let error_message = format!("failed to write to {}", root.display());

    fs::create_dir_all(&root).expect(&error_message);
    let lock = File::create(dir.with_extension("lock")).expect(&error_message);
    lock.lock().expect("failed to lock the cache entry");
    let completion_marker = dir.join(".complete");
    if !completion_marker.exists() {
        eprintln!("Setting up {}", dir.display());
        if dir.exists() {
            fs::remove_dir_all(&dir).expect(&error_message);
        }
        fs::create_dir(&dir).expect(&error_message);
        build(&dir);
        File::create(completion_marker).expect(&error_message);
    }
    dir
}

fn get_cache_root() -> PathBuf {
    env::var_os("XDG_CACHE_HOME")
        .filter(|path| !path.is_empty())
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .expect("neither HOME nor XDG_CACHE_HOME is set")
        .join("weir")
}
