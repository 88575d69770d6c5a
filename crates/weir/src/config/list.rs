//! Deserializes a list of tables. Each entry is validated during deserialization, so that errors have a line number.

use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, DeserializeOwned, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

pub(super) trait EntryCollector: Default {
    type Entry: DeserializeOwned;
    /// Descriptions of the expected list and entry, for serde's type errors.
    const EXPECTED_LIST: &str;
    const EXPECTED_ENTRY: &str;

    fn add_entry(&mut self, entry: Self::Entry) -> anyhow::Result<()>;
}

#[derive(Default)]
pub(super) struct ValidatedList<T>(pub T);

impl<'de, T: EntryCollector> Deserialize<'de> for ValidatedList<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut list = Self::default();
        list.append_entries(deserializer).map(|()| list)
    }
}

impl<T: EntryCollector> ValidatedList<T> {
    pub fn append_entries<'de, D: Deserializer<'de>>(&mut self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de, T: EntryCollector> Visitor<'de> for &mut ValidatedList<T> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(T::EXPECTED_LIST)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while entries.next_element_seed(EntrySeed(&mut self.0))?.is_some() {}
        Ok(())
    }
}

struct EntrySeed<'a, T>(&'a mut T);

impl<'de, T: EntryCollector> DeserializeSeed<'de> for EntrySeed<'_, T> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de, T: EntryCollector> Visitor<'de> for EntrySeed<'_, T> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(T::EXPECTED_ENTRY)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<(), A::Error> {
        self.0.add_entry(T::Entry::deserialize(MapAccessDeserializer::new(map))?).map_err(de::Error::custom)
    }
}
