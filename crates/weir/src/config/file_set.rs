//! Finds the files that `include` names, and detects changes to them and to the main file.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fmt::{self, Display};
use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use weir_quota::Pattern;

use super::file::{MAX_FILE_BYTES, get_base_dir};

/// The watcher reads the metadata of every file twice per second.
const MAX_INCLUDED_FILES: usize = 2000;
/// For all patterns together. It bounds the cost of a pattern that names the wrong directory.
const MAX_SCANNED_ENTRIES: usize = 20_000;
const CONFIG_EXTENSIONS: [&str; 3] = ["toml", "yaml", "yml"];

/// A path in which `*` matches any part of one name.
#[derive(Debug, Clone)]
pub(super) struct IncludePattern(String);

/// The main file and its `include` patterns.
#[derive(Default)]
pub struct FileSet {
    main_file: Option<PathBuf>,
    patterns: Vec<IncludePattern>,
}

/// Changes when a file of a [`FileSet`] is added, modified or removed.
#[derive(Clone, Default, PartialEq)]
pub struct FileSetFingerprint {
    main_file: Option<FileFingerprint>,
    /// `None` if the files cannot be listed.
    included_files: Option<Vec<(PathBuf, FileFingerprint)>>,
}

/// Symlinks are followed, so a Kubernetes ConfigMap update is detected.
#[derive(Clone, Copy, PartialEq)]
struct FileFingerprint {
    device_and_inode: (u64, u64),
    size: u64,
    modified_at: (i64, i64),
    /// A reload that failed for lack of permission is repeated after `chmod` or `chown`.
    inode_changed_at: (i64, i64),
}

#[derive(Debug, Default)]
pub struct IncludedFiles {
    /// In the order of the patterns, and then of the names' bytes. Each file is listed once, and the main file never.
    pub paths: Vec<PathBuf>,
    /// Config files that would be included if they had another extension.
    pub unmatched_paths: Vec<PathBuf>,
}

#[derive(Default)]
struct DirectoryScan {
    entry_count: usize,
    unmatched_paths: Vec<PathBuf>,
}

impl FileSet {
    /// Call it before the file is read, so that a concurrent write is detected as a change.
    pub(super) fn from_main_file(main_file: Option<&Path>) -> (Self, FileSetFingerprint) {
        let files = Self { main_file: main_file.map(Into::into), patterns: Vec::new() };
        let fingerprint = files.read_fingerprint();
        (files, fingerprint)
    }

    /// Adds the matching files to `fingerprint`. The patterns are kept after an error, so that its fix is detected.
    pub(super) fn include_patterns(
        &mut self,
        patterns: Vec<IncludePattern>,
        fingerprint: &mut FileSetFingerprint,
    ) -> Result<IncludedFiles> {
        (self.patterns, fingerprint.included_files) = (patterns, None);
        let mut scan = DirectoryScan::default();
        let files = fingerprint.included_files.insert(self.list_files(fingerprint.main_file, &mut scan)?);
        let paths = Vec::from_iter(files.iter().map(|(path, _)| path.clone()));
        let mut unmatched_paths = scan.unmatched_paths;
        unmatched_paths.sort();
        unmatched_paths.dedup();
        unmatched_paths.retain(|path| !paths.contains(path) && Some(path) != self.main_file.as_ref());
        Ok(IncludedFiles { paths, unmatched_paths })
    }

    pub fn read_fingerprint(&self) -> FileSetFingerprint {
        let main_file = self.main_file.as_ref().and_then(|path| fs::metadata(path).ok()).map(FileFingerprint::from);
        FileSetFingerprint { main_file, included_files: self.list_files(main_file, &mut DirectoryScan::default()).ok() }
    }

    fn list_files(
        &self,
        main_file: Option<FileFingerprint>,
        scan: &mut DirectoryScan,
    ) -> Result<Vec<(PathBuf, FileFingerprint)>> {
        let (mut files, mut listed_ids, mut total_size) = (Vec::new(), HashSet::new(), 0_u64);
        for pattern in &self.patterns {
            let mut matches = pattern.find_files(get_base_dir(self.main_file.as_deref()), scan)?;
            matches.retain(|(_, file)| Some(file.device_and_inode) != main_file.map(|main| main.device_and_inode));
            // A volume that is not mounted is an empty directory, and must not remove all limits.
            ensure!(
                !matches.is_empty(),
                "{:?} matches no file other than the main file; remove the pattern, or add a file, which may be empty",
                pattern.0
            );
            for (path, file) in matches.into_iter().filter(|(_, file)| listed_ids.insert(file.device_and_inode)) {
                total_size = total_size.saturating_add(file.size);
                files.push((path, file));
            }
            ensure!(files.len() <= MAX_INCLUDED_FILES, "the number of files exceeds the limit of {MAX_INCLUDED_FILES}");
            ensure!(total_size <= MAX_FILE_BYTES, "the total size of the files exceeds the limit of 64 MiB");
        }
        Ok(files)
    }
}

impl IncludePattern {
    fn find_files(&self, base_dir: &Path, scan: &mut DirectoryScan) -> Result<Vec<(PathBuf, FileFingerprint)>> {
        let (mut paths, mut has_wildcard) = (vec![base_dir.to_owned()], false);
        let mut components = Path::new(&self.0).iter().peekable();
        while let Some(component) = components.next() {
            let Some(pattern) = Pattern::parse(&component.to_string_lossy()) else {
                paths.iter_mut().for_each(|path| path.push(component));
                continue;
            };
            has_wildcard = true;
            for directory in std::mem::take(&mut paths) {
                let names = scan.list_visible_names(&directory)?.into_iter();
                if components.peek().is_some() {
                    paths
                        .extend(names.filter(|name| pattern.matches(name.as_bytes())).map(|name| directory.join(name)));
                    continue;
                }
                // Without an extension, the pattern would match backups such as `a.toml~`, and a README.
                let needs_config_extension = component.as_bytes().ends_with(b"*");
                for path in names.map(|name| directory.join(name)) {
                    let is_match = |path: &Path| path.file_name().is_some_and(|name| pattern.matches(name.as_bytes()));
                    if is_match(&path) && (!needs_config_extension || has_config_extension(&path)) {
                        paths.push(path);
                    } else if has_config_extension(&path)
                        && CONFIG_EXTENSIONS.iter().any(|extension| is_match(&path.with_extension(extension)))
                    {
                        scan.unmatched_paths.push(path);
                    }
                }
            }
        }
        let mut files = Vec::new();
        for path in paths {
            let metadata = match fs::metadata(&path) {
                Err(error) if has_wildcard && is_absent(error.kind()) && !path.is_symlink() => {
                    let siblings = CONFIG_EXTENSIONS.iter().map(|extension| path.with_extension(extension));
                    scan.unmatched_paths.extend(siblings.filter(|sibling| sibling.is_file()));
                    continue;
                }
                result => result.with_context(|| format!("cannot read {}", path.display()))?,
            };
            if !(has_wildcard && metadata.is_dir()) {
                // Opening a named pipe would block.
                ensure!(
                    metadata.is_file(),
                    "{} is not a file; use a pattern such as \"quotas/*.toml\"",
                    path.display()
                );
                files.push((path, metadata.into()));
            }
        }
        Ok(files)
    }
}

impl FromStr for IncludePattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() || text.contains("**") || text.contains(['?', '[', '{', '\\']) {
            return Err(format!(
                "{text:?} is not a path whose only wildcard is a single *, such as \"quotas/*.toml\" or \"teams/*/*.yaml\""
            ));
        }
        Ok(Self(text.into()))
    }
}

impl Display for IncludePattern {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl DirectoryScan {
    /// Returns sorted names, without hidden ones such as an editor's lock file or a ConfigMap's `..data`.
    fn list_visible_names(&mut self, directory: &Path) -> Result<Vec<OsString>> {
        let describe_error = || format!("cannot read the directory {}", directory.display());
        let entries = match fs::read_dir(Path::new(".").join(directory)) {
            Err(error) if is_absent(error.kind()) && (directory.is_file() || !directory.is_symlink()) => {
                return Ok(Vec::new());
            }
            result => result.with_context(describe_error)?,
        };
        let mut names = Vec::new();
        for entry in entries {
            self.entry_count += 1;
            ensure!(
                self.entry_count <= MAX_SCANNED_ENTRIES,
                "the number of entries in the patterns' directories exceeds the limit of {MAX_SCANNED_ENTRIES}"
            );
            names.push(entry.with_context(describe_error)?.file_name());
        }
        names.retain(|name| !name.as_bytes().starts_with(b"."));
        names.sort();
        Ok(names)
    }
}

impl From<Metadata> for FileFingerprint {
    fn from(metadata: Metadata) -> Self {
        Self {
            device_and_inode: (metadata.dev(), metadata.ino()),
            size: metadata.len(),
            modified_at: (metadata.mtime(), metadata.mtime_nsec()),
            inode_changed_at: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

fn is_absent(error_kind: ErrorKind) -> bool {
    matches!(error_kind, ErrorKind::NotFound | ErrorKind::NotADirectory)
}

fn has_config_extension(path: &Path) -> bool {
    path.extension().is_some_and(|actual| CONFIG_EXTENSIONS.iter().any(|known| actual.eq_ignore_ascii_case(known)))
}
