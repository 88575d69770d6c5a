use weir_wire::WireError;

/// Passes `frame` to `consume` with `chunk_size` new bytes per call. Returns the total number of bytes consumed, or
/// `None` if `consume` fails.
pub fn feed_chunks(
    frame: &mut [u8],
    chunk_size: u8,
    mut consume: impl FnMut(&mut [u8]) -> Result<usize, WireError>,
) -> Option<usize> {
    let (mut consumed, length) = (0, frame.len());
    for available in (0..length).step_by(usize::from(chunk_size).max(1)).chain([length]) {
        consumed += consume(&mut frame[consumed..available]).ok()?;
        assert!(consumed <= available);
    }
    Some(consumed)
}
