//! Atomic replacement of the files in the state directory, for crates that do not import each other.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    /// The file survives a crash of the process, but perhaps not one of the host.
    PageCache,
    /// The content and the rename are synced to disk.
    Fsync,
}

/// Creates or replaces `dir/file_name` with mode 0600. A reader sees the old or the new content, and a failure leaves no
/// temporary file.
pub fn write_atomically(dir: &Path, file_name: &str, content: &[u8], durability: Durability) -> io::Result<()> {
    stream_atomically(dir, file_name, durability, |writer| writer.write_all(content))
}

/// Like [`write_atomically`], for content that `write_content` produces piece by piece.
pub fn stream_atomically(
    dir: &Path,
    file_name: &str,
    durability: Durability,
    write_content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut writer = BufWriter::new(tempfile::NamedTempFile::new_in(dir)?);
    write_content(&mut writer)?;
    let file = writer.into_inner()?;
    if durability == Durability::Fsync {
        file.as_file().sync_all()?;
    }
    file.persist(dir.join(file_name))?;
    if durability == Durability::Fsync {
        File::open(dir)?.sync_all()?;
    }
    Ok(())
}
