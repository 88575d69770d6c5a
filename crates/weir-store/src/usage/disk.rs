//! `usage.db`: one proxy's usage pages. In a fleet, it holds only the pages that have not been uploaded yet.

use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension};

use crate::pages::{PageId, PageStore};
use crate::{StoreError, UsageError, sqlite};

const FILE_NAME: &str = "usage.db";
const MIGRATIONS: [&str; 1] = ["
    CREATE TABLE page (position INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, content BLOB NOT NULL) STRICT;
    CREATE TABLE writer (id TEXT NOT NULL) STRICT;
    INSERT INTO writer VALUES (hex(randomblob(16)));
"];

pub(super) struct DiskPageStore {
    connection: Mutex<Connection>,
    path: PathBuf,
    /// Identifies this database in the fleet store.
    pub writer_id: String,
}

impl DiskPageStore {
    pub fn open_in_directory(dir: &Path) -> Result<Self, StoreError> {
        // No integrity check: the file may be large, and a corrupt page is detected when it is read.
        let connection = sqlite::open_database(dir, FILE_NAME, &MIGRATIONS, "SELECT 'ok'")?;
        let path = dir.join(FILE_NAME);
        // Each page is read once, so a larger cache would only use memory.
        let writer_id = connection
            .execute_batch("PRAGMA cache_size = 32")
            .and_then(|()| connection.query_row("SELECT id FROM writer", [], |row| row.get(0)))
            .map_err(|error| StoreError::Corrupt(path.clone(), error.to_string()))?;
        Ok(Self { connection: connection.into(), path, writer_id })
    }

    fn with_connection<T>(
        &self,
        operation: impl FnOnce(&mut Connection) -> rusqlite::Result<T>,
    ) -> Result<T, UsageError> {
        operation(&mut self.connection.lock()).map_err(|error| UsageError::Sqlite(self.path.clone(), error))
    }
}

impl PageStore for &DiskPageStore {
    /// Returns ids in insertion order.
    fn list_pages(&mut self) -> Result<Vec<PageId>, UsageError> {
        let names: Vec<String> = self.with_connection(|connection| {
            let mut query = connection.prepare_cached("SELECT name FROM page ORDER BY position")?;
            query.query_map([], |row| row.get(0))?.collect()
        })?;
        Ok(names.iter().filter_map(|name| PageId::parse(name)).collect())
    }

    fn read_pages(&mut self, ids: &[PageId]) -> Result<Vec<Option<Vec<u8>>>, UsageError> {
        self.with_connection(|connection| {
            let mut query = connection.prepare_cached("SELECT content FROM page WHERE name = ?1")?;
            ids.iter().map(|id| query.query_row([id.to_string()], |row| row.get(0)).optional()).collect()
        })
    }

    fn replace_pages(&mut self, removed: &[PageId], added: Option<(PageId, &[u8])>) -> Result<(), UsageError> {
        self.with_connection(|connection| {
            let transaction = connection.transaction()?;
            if let Some((id, content)) = added {
                transaction.execute("INSERT INTO page (name, content) VALUES (?1, ?2)", (id.to_string(), content))?;
            }
            for id in removed {
                transaction.prepare_cached("DELETE FROM page WHERE name = ?1")?.execute([id.to_string()])?;
            }
            transaction.commit()
        })
    }
}
