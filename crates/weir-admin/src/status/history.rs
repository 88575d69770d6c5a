//! The encoding of a limit's history in a published snapshot: the last minute, in Base64, as the upper 16 bits of each
//! `f32`. Values are exact to 0.4%.

use data_encoding::BASE64;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serializer};

pub(super) const MAX_SAMPLES: usize = 60;

pub(super) fn serialize<S: Serializer>(history: &[[f32; 2]], serializer: S) -> Result<S::Ok, S::Error> {
    let values = history[history.len().saturating_sub(MAX_SAMPLES)..].as_flattened().iter();
    let bytes = values.flat_map(|value| ((value.to_bits().saturating_add(1 << 15) >> 16) as u16).to_le_bytes());
    serializer.serialize_str(&BASE64.encode(&Vec::from_iter(bytes)))
}

pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<[f32; 2]>, D::Error> {
    let bytes = BASE64.decode(<&str>::deserialize(deserializer)?.as_bytes()).map_err(Error::custom)?;
    let decode_value = |bytes: [u8; 2]| f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16);
    Ok(bytes.as_chunks().0.as_chunks().0.iter().take(MAX_SAMPLES).map(|pair| pair.map(decode_value)).collect())
}
