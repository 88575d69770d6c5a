//! `quotas.db`: live quotas and their change history.

use std::fs::{self, File, TryLockError};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, OptionalExtension, params};
use weir_quota::{Change, Key};

use crate::record::{DecodeError, Rank, StoredRow};
use crate::{ChangeRecord, StoreError, sqlite};

const FILE_NAME: &str = "quotas.db";
/// Entity names use config file syntax, and '' means absent.
const MIGRATIONS: [&str; 2] = [
    "
    CREATE TABLE quota (
        user TEXT NOT NULL, client_id TEXT NOT NULL, ip TEXT NOT NULL, key TEXT NOT NULL,
        value REAL NOT NULL, expires_ms INTEGER, at_ms INTEGER NOT NULL, by TEXT NOT NULL,
        is_temporary INTEGER NOT NULL,
        PRIMARY KEY (user, client_id, ip, key, is_temporary)
    ) STRICT;
    CREATE TABLE history (
        user TEXT NOT NULL, client_id TEXT NOT NULL, ip TEXT NOT NULL, key TEXT NOT NULL,
        value REAL, expires_ms INTEGER, at_ms INTEGER NOT NULL, by TEXT NOT NULL,
        id INTEGER PRIMARY KEY
    ) STRICT;
",
    "
    CREATE TABLE versioned (
        user TEXT NOT NULL, client_id TEXT NOT NULL, ip TEXT NOT NULL, topic TEXT NOT NULL, key TEXT NOT NULL,
        value REAL, scope TEXT, expires_ms INTEGER, at_ms INTEGER NOT NULL, by TEXT NOT NULL,
        version INTEGER NOT NULL, is_temporary INTEGER NOT NULL,
        PRIMARY KEY (user, client_id, ip, topic, key, is_temporary)
    ) STRICT;
    INSERT INTO versioned
        SELECT user, client_id, ip, '', key, value, NULL, expires_ms, at_ms, by, at_ms * 1000, is_temporary FROM quota;
    DROP TABLE quota;
    ALTER TABLE versioned RENAME TO quota;
    ALTER TABLE history ADD topic TEXT NOT NULL DEFAULT '';
    ALTER TABLE history ADD scope TEXT;
    ALTER TABLE history ADD version INTEGER NOT NULL DEFAULT 0;
",
];
/// The windows of the records in `quota` and `history`. The table is created on first use, without a new schema version,
/// so that earlier releases still open the file. They ignore it, and a record that they write has no window.
const CREATE_WINDOW_TABLE: &str = "
    CREATE TABLE IF NOT EXISTS record_window (
        version INTEGER NOT NULL, user TEXT NOT NULL, client_id TEXT NOT NULL, ip TEXT NOT NULL, topic TEXT NOT NULL,
        key TEXT NOT NULL, seconds REAL NOT NULL,
        PRIMARY KEY (version, user, client_id, ip, topic, key)
    ) STRICT, WITHOUT ROWID
";
/// The first release refuses to open a file whose `quota` or `history` has a key that it does not know. Such records are
/// in these tables, which are also created on first use. The two history tables share one sequence of ids.
const CREATE_EXTENDED_TABLES: &str = "
    CREATE TABLE IF NOT EXISTS extended_quota (
        user TEXT NOT NULL, client_id TEXT NOT NULL, ip TEXT NOT NULL, topic TEXT NOT NULL, key TEXT NOT NULL,
        value REAL, scope TEXT, expires_ms INTEGER, at_ms INTEGER NOT NULL, by TEXT NOT NULL,
        version INTEGER NOT NULL, is_temporary INTEGER NOT NULL,
        PRIMARY KEY (user, client_id, ip, topic, key, is_temporary)
    ) STRICT;
    CREATE TABLE IF NOT EXISTS extended_history (
        user TEXT NOT NULL, client_id TEXT NOT NULL, ip TEXT NOT NULL, key TEXT NOT NULL,
        value REAL, expires_ms INTEGER, at_ms INTEGER NOT NULL, by TEXT NOT NULL,
        id INTEGER PRIMARY KEY, topic TEXT NOT NULL, scope TEXT, version INTEGER NOT NULL
    ) STRICT;
";
/// The [`crate::ChangeContext`] of a history row, as JSON. It is also created on first use. An earlier release may use
/// an id again, so a row is identified by its version too.
const CREATE_CONTEXT_TABLE: &str = "CREATE TABLE IF NOT EXISTS history_context (id INTEGER PRIMARY KEY, version INTEGER NOT NULL, json TEXT NOT NULL) STRICT";
const EXTENDED_PREFIX: &str = "extended_";
const WHERE_SAME_RECORD: &str =
    "WHERE (record.version, record.user, record.client_id, record.ip, record.topic, record.key)
    = (record_window.version, record_window.user, record_window.client_id, record_window.ip, record_window.topic,
        record_window.key)";
const COLUMNS: &str = "user, client_id, ip, topic, key, value, scope, expires_ms, at_ms, by, version";
const PLACEHOLDERS: &str = "?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11";
const WHERE_LAYER: &str = "WHERE (user, client_id, ip, topic, key, is_temporary) = (?1, ?2, ?3, ?4, ?5, ?6)";
const MAX_HISTORY_ROWS: i64 = 1_000_000;

pub(crate) struct QuotaDatabase {
    connection: Connection,
    path: PathBuf,
    /// True in a fleet, where a removed value must be distinguished from a missing one.
    keeps_tombstones: bool,
    /// An exclusive lock on the state directory, because a second process would not see this one's changes.
    _lock: File,
}

impl QuotaDatabase {
    pub fn open_in_directory(dir: &Path, keeps_tombstones: bool) -> Result<Self, StoreError> {
        let directory_error = |error| StoreError::StateDirectory(dir.into(), error);
        let lock = fs::create_dir_all(dir).and_then(|()| File::create(dir.join("lock"))).map_err(directory_error)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => StoreError::DirectoryLocked(dir.into()),
            TryLockError::Error(error) => directory_error(error),
        })?;
        let connection = sqlite::open_database(dir, FILE_NAME, &MIGRATIONS, "PRAGMA integrity_check(1)")?;
        Ok(Self { connection, path: dir.join(FILE_NAME), keeps_tombstones, _lock: lock })
    }

    pub fn visit_live_records(&self, visit: impl FnMut(ChangeRecord)) -> Result<(), StoreError> {
        self.visit_records("quota", "", visit)
    }

    #[cfg(test)]
    pub fn read_live_records(&self) -> Result<Vec<ChangeRecord>, StoreError> {
        self.query_records("quota", "")
    }

    /// Returns 0 if the history is empty.
    pub fn read_last_history_id(&self) -> Result<i64, StoreError> {
        read_last_history_id(&self.connection).map_err(|error| StoreError::Sqlite(self.path.clone(), error))
    }

    /// Returns the changes with `ids`, newest first.
    pub fn read_history(&self, ids: RangeInclusive<i64>) -> Result<Vec<ChangeRecord>, StoreError> {
        let (first_id, last_id) = ids.into_inner();
        self.query_records(
            "history",
            &format!("WHERE id BETWEEN {first_id} AND {last_id} ORDER BY id DESC, version DESC"),
        )
    }

    /// Returns the oldest `limit` tombstones whose version is below `max_version`.
    pub fn read_tombstones(&self, max_version: i64, limit: usize) -> Result<Vec<ChangeRecord>, StoreError> {
        self.query_records(
            "quota",
            &format!("WHERE value IS NULL AND version < {max_version} ORDER BY version LIMIT {limit}"),
        )
    }

    /// Returns the rank of the stored record in the layer of each of `records`.
    pub fn read_ranks(&self, records: &[ChangeRecord]) -> Result<Vec<Option<Rank>>, StoreError> {
        let run_query = || {
            let window_column = format_window_column(&self.connection)?;
            let prefixes = list_table_prefixes(&self.connection)?;
            let read_rank = |record: &ChangeRecord| {
                let prefix = get_table_prefix(&record.change);
                if !prefixes.contains(&prefix) {
                    return Ok(None);
                }
                let query =
                    format!("SELECT version, {window_column} NOT NULL FROM {prefix}quota AS record {WHERE_LAYER}");
                let mut query = self.connection.prepare_cached(&query)?;
                query.query_row(StoredRow::from(record).to_layer_key(), |row| row.try_into()).optional()
            };
            records.iter().map(read_rank).collect()
        };
        rusqlite::Result::map_err(run_query(), |error| StoreError::Sqlite(self.path.clone(), error))
    }

    /// Deletes the rows in the layers of `records`, and leaves no tombstones.
    pub fn delete_records(&mut self, records: &[ChangeRecord]) -> Result<(), StoreError> {
        let result = self.connection.transaction().and_then(|transaction| {
            for prefix in list_table_prefixes(&transaction)? {
                let mut delete_quota =
                    transaction.prepare_cached(&format!("DELETE FROM {prefix}quota {WHERE_LAYER}"))?;
                for row in records.iter().map(StoredRow::from) {
                    delete_quota.execute(row.to_layer_key())?;
                }
            }
            transaction.commit()
        });
        result.map_err(|error| StoreError::Sqlite(self.path.clone(), error))
    }

    /// Writes `records` in one transaction, which is synced to disk before this returns.
    pub fn write_records(&mut self, records: &[ChangeRecord]) -> Result<(), StoreError> {
        if records.is_empty() {
            return Ok(());
        }
        let result = self.connection.transaction().and_then(|transaction| {
            if records.iter().any(|record| get_table_prefix(&record.change) == EXTENDED_PREFIX) {
                transaction.execute_batch(CREATE_EXTENDED_TABLES)?;
            }
            let last_id = read_last_history_id(&transaction)?;
            for prefix in list_table_prefixes(&transaction)? {
                let mut delete_quota =
                    transaction.prepare_cached(&format!("DELETE FROM {prefix}quota {WHERE_LAYER}"))?;
                let mut upsert_quota = transaction
                    .prepare_cached(&format!("REPLACE INTO {prefix}quota VALUES ({PLACEHOLDERS}, ?8 IS NOT NULL)"))?;
                let mut insert_history = transaction.prepare_cached(&format!(
                    "INSERT INTO {prefix}history ({COLUMNS}, id) VALUES ({PLACEHOLDERS}, ?12)"
                ))?;
                let mut history_id = last_id;
                for record in records {
                    history_id += i64::from(record.has_history_entry());
                    if get_table_prefix(&record.change) != *prefix {
                        continue;
                    }
                    let row = StoredRow::from(record);
                    let StoredRow {
                        user, client_id, ip, topic, key, value, scope, expires_ms, at_ms, by, version, ..
                    } = &row;
                    let values = params![user, client_id, ip, topic, key, value, scope, expires_ms, at_ms, by, version];
                    if value.is_some() || self.keeps_tombstones {
                        upsert_quota.execute(values)
                    } else {
                        delete_quota.execute(row.to_layer_key())
                    }?;
                    if record.has_history_entry() {
                        insert_history.execute(&*[values, params![history_id]].concat())?;
                    }
                    if let Some(context) = row.context.as_ref().filter(|_| record.has_history_entry()) {
                        transaction.prepare_cached(CREATE_CONTEXT_TABLE)?.execute([])?;
                        transaction
                            .prepare_cached("REPLACE INTO history_context VALUES (?1, ?2, ?3)")?
                            .execute(params![history_id, version, serde_json::json!(context).to_string()])?;
                    }
                    if let Some(seconds) = row.window_seconds {
                        transaction.prepare_cached(CREATE_WINDOW_TABLE)?.execute([])?;
                        transaction
                            .prepare_cached("REPLACE INTO record_window VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)")?
                            .execute(params![version, user, client_id, ip, topic, key, seconds])?;
                    }
                }
            }
            trim_history(&transaction, MAX_HISTORY_ROWS)?;
            transaction.commit()
        });
        result.map_err(|error| StoreError::Sqlite(self.path.clone(), error))
    }

    fn query_records(&self, table: &str, clauses: &str) -> Result<Vec<ChangeRecord>, StoreError> {
        let mut records = Vec::new();
        self.visit_records(table, clauses, |record| records.push(record)).map(|()| records)
    }

    /// Queries `table` and its extension. `clauses` is the rest of the query.
    fn visit_records(&self, table: &str, clauses: &str, mut visit: impl FnMut(ChangeRecord)) -> Result<(), StoreError> {
        let mut run_query = || {
            let (window, source) = (format_window_column(&self.connection)?, format_union(&self.connection, table)?);
            let context = match table == "history" && has_context_table(&self.connection)? {
                true => "(SELECT json FROM history_context WHERE (id, version) = (record.id, record.version))",
                false => "NULL",
            };
            let query = format!("SELECT {COLUMNS}, {window}, {context} FROM {source} AS record {clauses}");
            self.connection
                .prepare(&query)?
                .query_and_then([], parse_row)?
                .try_for_each(|record| record.map(&mut visit))
        };
        run_query().map_err(|error| StoreError::Corrupt(self.path.clone(), error.to_string()))
    }
}

/// Returns the prefix of the tables that store `change`.
fn get_table_prefix(change: &Change) -> &'static str {
    use Key::*;
    match change.key {
        _ if change.entity.tenant.is_some() => EXTENDED_PREFIX,
        ProducerByteRate | ConsumerByteRate | RequestPercentage | RequestRate | MaxConnections | Exempt | Suspended => {
            ""
        }
        ConnectionCreationRate if change.entity.is_ip() => "",
        _ => EXTENDED_PREFIX,
    }
}

/// Returns the prefixes of the tables that exist.
fn list_table_prefixes(connection: &Connection) -> rusqlite::Result<&'static [&'static str]> {
    Ok(if connection.table_exists(None, "extended_quota")? { &["", EXTENDED_PREFIX] } else { &[""] })
}

/// Returns an SQL expression for the rows of `table` and of its extension.
fn format_union(connection: &Connection, table: &str) -> rusqlite::Result<String> {
    let queries = list_table_prefixes(connection)?.iter().map(|prefix| format!("SELECT * FROM {prefix}{table}"));
    Ok(format!("({})", Vec::from_iter(queries).join(" UNION ALL ")))
}

fn read_last_history_id(connection: &Connection) -> rusqlite::Result<i64> {
    list_table_prefixes(connection)?.iter().try_fold(0, |last_id, prefix| {
        let query = format!("SELECT coalesce(max(id), 0) FROM {prefix}history");
        Ok(connection.query_row(&query, [], |row| row.get::<_, i64>(0))?.max(last_id))
    })
}

fn has_window_table(connection: &Connection) -> rusqlite::Result<bool> {
    connection.table_exists(None, "record_window")
}

fn has_context_table(connection: &Connection) -> rusqlite::Result<bool> {
    connection.table_exists(None, "history_context")
}

/// Returns an SQL expression for the window of the row `record`.
fn format_window_column(connection: &Connection) -> rusqlite::Result<String> {
    let subquery = || format!("(SELECT seconds FROM record_window {WHERE_SAME_RECORD})");
    Ok(if has_window_table(connection)? { subquery() } else { "NULL".into() })
}

/// Keeps the latest `max_row_count` changes, and the windows that they or the live records refer to.
fn trim_history(connection: &Connection, max_row_count: i64) -> rusqlite::Result<()> {
    let (max_deleted_id, mut deleted_count) = (read_last_history_id(connection)? - max_row_count, 0);
    for prefix in list_table_prefixes(connection)? {
        deleted_count +=
            connection.execute(&format!("DELETE FROM {prefix}history WHERE id <= ?1"), [max_deleted_id])?;
    }
    if deleted_count > 0 && has_context_table(connection)? {
        connection.execute("DELETE FROM history_context WHERE id <= ?1", [max_deleted_id])?;
    }
    if deleted_count > 0 && has_window_table(connection)? {
        let (history, quota) = (format_union(connection, "history")?, format_union(connection, "quota")?);
        connection.execute_batch(&format!(
            "DELETE FROM record_window WHERE version < (SELECT version FROM {history} WHERE id = {max_deleted_id} + 1)
                AND NOT EXISTS (SELECT 1 FROM {quota} AS record {WHERE_SAME_RECORD})"
        ))?;
    }
    Ok(())
}

fn parse_row(row: &rusqlite::Row) -> Result<ChangeRecord, DecodeError> {
    let (user, client_id, ip, topic, key, value, scope, expires_ms, at_ms, by, version, window_seconds, context) =
        row.try_into()?;
    let context = Option::<String>::as_deref(&context).map(serde_json::from_str).transpose()?;
    StoredRow { user, client_id, ip, topic, key, value, scope, expires_ms, at_ms, by, version, window_seconds, context }
        .into_record()
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use weir_quota::{Entity, Name};

    use super::*;

    fn build_record(name: &str) -> ChangeRecord {
        let entity = Entity { user: Name::Exact(name.into()), client_id: Name::Default, ..Entity::default() };
        let change = Change::new(entity, Key::ProducerByteRate, Some(1024.0));
        ChangeRecord {
            change,
            expires_at: None,
            changed_at: Timestamp::UNIX_EPOCH,
            author: "me".into(),
            version: 0,
            context: None,
        }
    }

    #[test]
    fn newer_schema_version_is_rejected() {
        let dir = tempfile::tempdir().unwrap();
        QuotaDatabase::open_in_directory(dir.path(), false)
            .unwrap()
            .connection
            .execute_batch("PRAGMA user_version = 999")
            .unwrap();
        assert!(matches!(
            QuotaDatabase::open_in_directory(dir.path(), false),
            Err(StoreError::UnsupportedSchema(_, 999))
        ));
    }

    #[test]
    fn window_outranks_copy_of_earlier_release_and_outlives_history() {
        let dir = tempfile::tempdir().unwrap();
        let mut database = QuotaDatabase::open_in_directory(dir.path(), false).unwrap();
        let build_windowed = |name, version| {
            let record = build_record(name);
            let change = Change { window: Some(std::time::Duration::from_millis(10_300)), ..record.change };
            ChangeRecord { change, version, ..record }
        };
        database.write_records(&[build_record("a")]).unwrap();
        let read_rank = |database: &QuotaDatabase| database.read_ranks(&[build_record("a")]).unwrap()[0].unwrap();
        assert!(read_rank(&database) < build_windowed("a", 0).get_rank());
        database.write_records(&[build_windowed("a", 0)]).unwrap();
        assert_eq!(read_rank(&database), build_windowed("a", 0).get_rank());

        database.write_records(&[build_windowed("b", 1), build_windowed("b", 2)]).unwrap();
        trim_history(&database.connection, 1).unwrap();
        assert_eq!(database.read_live_records().unwrap(), [build_windowed("a", 0), build_windowed("b", 2)]);
        assert_eq!(database.read_history(0..=9).unwrap(), [build_windowed("b", 2)]);
        let window_count = database.connection.query_row("SELECT count(*) FROM record_window", [], |row| row.get(0));
        assert_eq!(window_count, Ok(2));
    }

    #[test]
    fn keys_that_the_first_release_rejects_stay_out_of_its_tables() {
        let dir = tempfile::tempdir().unwrap();
        let mut database = QuotaDatabase::open_in_directory(dir.path(), true).unwrap();
        let keys = [Key::Blocked, Key::RequestRate, Key::ConnectionCreationRate, Key::ProducerByteRate];
        let records = keys.map(|key| {
            let record = build_record("a");
            let window = key.is_rate().then_some(std::time::Duration::from_secs(5));
            ChangeRecord { change: Change { key, window, ..record.change }, version: 1, ..record }
        });
        assert_eq!(database.read_ranks(&records).unwrap(), [None; 4]);
        records.chunks(3).for_each(|chunk| database.write_records(chunk).unwrap());
        let query = "SELECT group_concat(key ORDER BY key) FROM (SELECT key FROM quota UNION SELECT key FROM history)";
        assert_eq!(
            database.connection.query_row(query, [], |row| row.get(0)),
            Ok("producer_byte_rate,request_rate".to_owned())
        );
        assert!(database.read_history(2..=4).unwrap().iter().eq(records[1..].iter().rev()));
        assert_eq!(database.read_ranks(&records).unwrap(), records.each_ref().map(|record| Some(record.get_rank())));

        let tombstone = ChangeRecord { context: None, ..records[0].to_removal("me", 2) };
        database.write_records(std::slice::from_ref(&tombstone)).unwrap();
        trim_history(&database.connection, 1).unwrap();
        assert_eq!(database.read_tombstones(3, 9).unwrap(), database.read_history(0..=9).unwrap());
        database.delete_records(&[tombstone]).unwrap();
        let live_records = database.read_live_records().unwrap();
        assert!(live_records.len() == 3 && records[1..].iter().all(|record| live_records.contains(record)));
    }

    #[test]
    fn full_disk_rolls_back_transaction() {
        let dir = tempfile::tempdir().unwrap();
        let mut database = QuotaDatabase::open_in_directory(dir.path(), false).unwrap();
        database.write_records(&[build_record("first")]).unwrap();
        database.connection.execute_batch("PRAGMA max_page_count = 12").unwrap();

        let records: Vec<_> = (0..1000).map(|index| build_record(&index.to_string())).collect();
        assert!(database.write_records(&records).unwrap_err().to_string().contains("disk is full"));
        assert_eq!(database.read_live_records().unwrap(), [build_record("first")]);
    }
}
