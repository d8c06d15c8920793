//! Reads a config file or a key file as text.

use std::io;
use std::path::Path;

#[derive(Debug, thiserror::Error)]
pub enum TextError {
    #[error(transparent)]
    Unreadable(#[from] io::Error),
    #[error("stream did not contain valid UTF-8")]
    Undecodable,
}

/// Windows tools save with a byte order mark, and PowerShell in UTF-16. `decode` follows the mark
/// and drops it, and takes a file without one as UTF-8.
pub fn read(path: &Path) -> Result<String, TextError> {
    let bytes = std::fs::read(path)?;
    let (text, _encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed { Err(TextError::Undecodable) } else { Ok(text.into_owned()) }
}
