//! The history of the config file: what each reload or start changed. Each proxy records only its own file, so a
//! fleet lists a change once.

use std::collections::HashMap;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weir_fs::{Durability, stream_atomically, write_atomically};
use weir_quota::{Entity, Mode, Rule, TENANT_KEYS};

use crate::{FileQuotas, FileRule, Origin};

/// The settings of the last file, one per line: a [`SettingId`], a [`SettingValue`] and, if an included file has the
/// setting, that file's name. The columns are JSON, separated by tabs.
const SNAPSHOT_FILE_NAME: &str = "config-snapshot.tsv";
/// One [`FileChange`] per line, oldest first.
const HISTORY_FILE_NAME: &str = "config-history.jsonl";
/// The other changes of a reload are only counted.
const MAX_CHANGES_PER_RELOAD: usize = 50;
/// Each reload that changes something rewrites the file.
const MAX_HISTORY_ENTRIES: usize = 5000;

/// The key of a tenant's member. Its entity has both the tenant and the member's name.
pub const MEMBER_KEY: &str = "member";
/// Precedes the keys under `[capacity]`.
pub const CAPACITY_KEY_PREFIX: &str = "capacity.";

pub struct FileHistory {
    dir: PathBuf,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FileChange {
    pub at_ms: i64,
    pub difference: FileDifference,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileDifference {
    /// A setting that was added has no `previous`, and one that was removed has no `current`.
    Setting {
        id: Box<SettingId>,
        previous: Option<SettingValue>,
        current: Option<SettingValue>,
        /// The file that has the setting, or had it before its removal. `None` for the main file.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        included_file: Option<String>,
    },
    /// The totals of a reload whose changes are not all listed.
    Summary { added_count: usize, changed_count: usize, removed_count: usize, listed_count: usize },
}

/// The fields of [`Entity::get_names`] in config file syntax, the tenant, the key, whether the mode is shadow, and the
/// schedule.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SettingId(pub [Option<String>; 4], pub Option<String>, pub String, pub bool, pub Option<String>);

/// The value, the scope, and the window in seconds.
#[derive(Debug, Serialize, Deserialize)]
pub struct SettingValue(pub f64, pub Option<String>, pub Option<f64>);

impl FileHistory {
    pub(crate) fn new(dir: &Path) -> Self {
        Self { dir: dir.into() }
    }

    /// Records how `file` differs from that of the previous call, which may be from an earlier run. The first file in
    /// a state directory has no entries. It must not be called concurrently.
    pub fn record_changes(&self, file: &FileQuotas, now: Timestamp) -> io::Result<()> {
        let differences = match self.find_changed_lines(file)? {
            Some([previous, current]) if previous.is_empty() && current.is_empty() => return Ok(()),
            Some([previous, current]) => compare_snapshots(&previous, &current),
            None => Vec::new(),
        };
        if !differences.is_empty() {
            let mut history = self.read_text(HISTORY_FILE_NAME)?;
            for difference in differences {
                history += &(serde_json::to_string(&FileChange { at_ms: now.as_millisecond(), difference })? + "\n");
            }
            let start = history.rmatch_indices('\n').nth(MAX_HISTORY_ENTRIES).map_or(0, |(index, _)| index + 1);
            write_atomically(&self.dir, HISTORY_FILE_NAME, &history.as_bytes()[start..], Durability::Fsync)?;
        }
        stream_atomically(&self.dir, SNAPSHOT_FILE_NAME, Durability::Fsync, |writer| {
            visit_snapshot_lines(file, |line| writeln!(writer, "{line}"))
        })
    }

    /// Returns the changes newest first, without any that this version cannot decode.
    pub fn read_changes(&self) -> io::Result<Vec<FileChange>> {
        Ok(self.read_text(HISTORY_FILE_NAME)?.lines().rev().filter_map(parse_json).collect())
    }

    /// Returns the lines that only the stored snapshot has, and those that only the snapshot of `file` has, or `None` if
    /// nothing is stored. Neither snapshot is held in memory, because each is larger than the rules themselves.
    fn find_changed_lines(&self, file: &FileQuotas) -> io::Result<Option<[String; 2]>> {
        let (hasher, mut hashes) = (RandomState::new(), Vec::new());
        visit_snapshot_lines(file, |line| {
            hashes.push(hasher.hash_one(line));
            Ok(())
        })?;
        hashes.sort_unstable();
        hashes.dedup();
        let find_index = |line: &str| hashes.binary_search(&hasher.hash_one(line)).ok();
        let (mut is_stored, [mut previous, mut current]) = (vec![false; hashes.len()], [const { String::new() }; 2]);
        let result = File::open(self.dir.join(SNAPSHOT_FILE_NAME)).and_then(|stored_file| {
            BufReader::new(stored_file).lines().try_fold(false, |_, line| {
                let line = line?;
                match find_index(&line) {
                    Some(index) => is_stored[index] = true,
                    None => previous.extend([line.as_str(), "\n"]),
                }
                Ok(true)
            })
        });
        if !default_if_unreadable(result)? {
            return Ok(None);
        }
        visit_snapshot_lines(file, |line| {
            current.extend(find_index(line).filter(|index| !is_stored[*index]).into_iter().flat_map(|_| [line, "\n"]));
            Ok(())
        })?;
        Ok(Some([previous, current]))
    }

    fn read_text(&self, file_name: &str) -> io::Result<String> {
        default_if_unreadable(fs::read_to_string(self.dir.join(file_name)))
    }
}

/// A file that is missing or is not text counts as empty.
fn default_if_unreadable<T: Default>(result: io::Result<T>) -> io::Result<T> {
    result.or_else(|error| match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::InvalidData => Ok(T::default()),
        _ => Err(error),
    })
}

fn visit_snapshot_lines(file: &FileQuotas, mut visit: impl FnMut(&str) -> io::Result<()>) -> io::Result<()> {
    visit_settings(file, |id, value, origin| {
        let mut line = format!("{}\t{}", serde_json::to_string(&id)?, serde_json::to_string(&value)?);
        if let Some(file_name) = origin.included_file.as_deref() {
            line.extend(["\t", &serde_json::to_string(file_name)?]);
        }
        visit(&line)
    })
}

/// Visits the window, the capacity, the members and values of each tenant, and the rules.
pub fn visit_settings<E>(
    file: &FileQuotas,
    mut visit: impl FnMut(SettingId, SettingValue, &Origin) -> Result<(), E>,
) -> Result<(), E> {
    let build_id = |entity: &Entity, key: &str, mode, schedule: Option<String>| {
        let (names, tenant) = (entity.get_names().map(|(_, name)| name.to_config_string()), entity.tenant.as_deref());
        SettingId(names, tenant.map(Into::into), key.into(), mode == Mode::Shadow, schedule)
    };
    let (FileQuotas { rules, tenants, window, .. }, main_file) = (file, Origin::default());
    let to_value = |number| SettingValue(number, None, None);
    visit(build_id(&Entity::default(), "window", Mode::Enforce, None), to_value(window.as_secs_f64()), &main_file)?;
    for (key, rate) in TENANT_KEYS.into_iter().zip(tenants.capacity).filter_map(|(key, rate)| Some((key, rate?))) {
        let key = [CAPACITY_KEY_PREFIX, key.name()].concat();
        visit(build_id(&Entity::default(), &key, tenants.mode, None), to_value(rate as f64), &main_file)?;
    }
    for (index, tenant) in tenants.list.iter().enumerate() {
        let origin = file.get_tenant_origin(index);
        for member in &tenant.members {
            let entity = Entity { tenant: Some(tenant.name.as_str().into()), ..member.clone() };
            visit(build_id(&entity, MEMBER_KEY, Mode::Enforce, None), to_value(1.0), &origin)?;
        }
        for Rule { entity, key, value, mode, .. } in tenant.to_rules(tenants.mode) {
            visit(build_id(&entity, key.name(), mode, None), to_value(value), &origin)?;
        }
    }
    for FileRule { rule, schedule, origin } in rules {
        let Rule { entity, key, value, scope, window, mode } = &**rule;
        let value = SettingValue(*value, Some(scope.name().into()), window.map(|window| window.as_secs_f64()));
        visit(build_id(entity, key.name(), *mode, schedule.as_ref().map(ToString::to_string)), value, origin)?;
    }
    Ok(())
}

fn compare_snapshots(previous: &str, current: &str) -> Vec<FileDifference> {
    let (mut differences, mut counts) = (Vec::new(), [0; 3]);
    let mut add_difference = |id: &str, previous: Option<SnapshotValue>, current: Option<SnapshotValue>| {
        counts[if current.is_some() { usize::from(previous.is_some()) } else { 2 }] += 1;
        if differences.len() < MAX_CHANGES_PER_RELOAD {
            let included_file = current.or(previous).and_then(|value| parse_json(value.included_file));
            let [previous, current] = [previous, current].map(|value| parse_json(value?.json));
            differences.extend(parse_json(id).map(|id| FileDifference::Setting {
                id,
                previous,
                current,
                included_file,
            }));
        }
    };
    // A matched setting is kept as `None`, because a tenant may list a member twice.
    let mut unmatched: HashMap<_, _> = split_settings(previous).map(|(id, value)| (id, Some(value))).collect();
    for (id, value) in split_settings(current) {
        match unmatched.get_mut(id).map(Option::take) {
            None => add_difference(id, None, Some(value)),
            Some(Some(previous)) if previous.json != value.json => add_difference(id, Some(previous), Some(value)),
            Some(_) => {}
        }
    }
    for (id, _) in split_settings(previous) {
        unmatched.remove(id).flatten().into_iter().for_each(|value| add_difference(id, Some(value), None));
    }
    let ([added_count, changed_count, removed_count], listed_count) = (counts, differences.len());
    if added_count + changed_count + removed_count > listed_count {
        differences.push(FileDifference::Summary { added_count, changed_count, removed_count, listed_count });
    }
    differences
}

/// The columns of a snapshot line that follow the id.
#[derive(Clone, Copy)]
struct SnapshotValue<'a> {
    json: &'a str,
    /// Empty for the main file.
    included_file: &'a str,
}

fn split_settings(snapshot: &str) -> impl Iterator<Item = (&str, SnapshotValue<'_>)> {
    snapshot.lines().filter_map(|line| {
        let mut columns = line.split('\t');
        Some((columns.next()?, SnapshotValue { json: columns.next()?, included_file: columns.next().unwrap_or("") }))
    })
}

fn parse_json<T: DeserializeOwned>(text: &str) -> Option<T> {
    serde_json::from_str(text).ok()
}
