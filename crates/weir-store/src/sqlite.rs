//! Opens a SQLite database in the state directory and migrates its schema.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use rusqlite::{Connection, MAIN_DB, OpenFlags};
use weir_fs::{Durability, write_atomically};

use crate::StoreError;

/// `migrations[n]` takes the schema from version n to n + 1; a released migration must never change. `check_query`
/// must return "ok" for an intact file.
pub(crate) fn open_database(
    dir: &Path,
    file_name: &str,
    migrations: &[&str],
    check_query: &str,
) -> Result<Connection, StoreError> {
    let path = dir.join(file_name);
    let sqlite_error = |error| StoreError::Sqlite(path.clone(), error);
    // A dangling symlink, such as one to an unmounted volume, is not a first start.
    if fs::symlink_metadata(&path).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        // The file is created with its schema, so a file without one is always corrupt.
        let mut connection = Connection::open_in_memory().map_err(sqlite_error)?;
        run_migrations(&mut connection, migrations, 0).map_err(sqlite_error)?;
        let image = connection.serialize(MAIN_DB).map_err(sqlite_error)?;
        write_atomically(dir, file_name, &image, Durability::Fsync)
            .map_err(|error| StoreError::StateDirectory(dir.into(), error))?;
    }

    let corrupt_error = |cause: String| StoreError::Corrupt(path.clone(), cause);
    let inspected = open_connection(&path).and_then(|connection| {
        let check_result: String = connection.query_row(check_query, [], |row| row.get(0))?;
        let version: u32 = connection.query_row("PRAGMA user_version", [], |row| row.get(0))?;
        Ok((connection, check_result, version as usize))
    });
    match inspected.map_err(|error| corrupt_error(error.to_string()))? {
        (_, check_result, _) if check_result != "ok" => Err(corrupt_error(check_result)),
        (_, _, 0) => Err(corrupt_error("the file has no schema".into())),
        (_, _, version) if version > migrations.len() => Err(StoreError::UnsupportedSchema(path, version)),
        (mut connection, _, version) => {
            run_migrations(&mut connection, migrations, version).map(|()| connection).map_err(sqlite_error)
        }
    }
}

fn open_connection(path: &Path) -> rusqlite::Result<Connection> {
    let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    // WAL mode is not used: a corrupt WAL silently loses its tail, and without one the database file is a full backup.
    connection.execute_batch("PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = FULL;")?;
    Ok(connection)
}

fn run_migrations(connection: &mut Connection, migrations: &[&str], from_version: usize) -> rusqlite::Result<()> {
    for (index, migration) in migrations.iter().enumerate().skip(from_version) {
        let transaction = connection.transaction()?;
        transaction.execute_batch(&format!("{migration} PRAGMA user_version = {};", index + 1))?;
        transaction.commit()?;
    }
    Ok(())
}
