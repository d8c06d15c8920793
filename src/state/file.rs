//! The state file: where it is, what is in it, and how it is replaced.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::fleet::SavedDrain;
use crate::health::SavedPairs;

const FORMAT_VERSION: u64 = 1;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedState {
    pub drains: Vec<SavedDrain>,
    #[serde(flatten)]
    pub pairs: SavedPairs,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    state_version: u64,
    #[serde(flatten)]
    state: T,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("cannot be read: {0}")]
    Unreadable(io::Error),
    #[error("is damaged: {0}")]
    Damaged(#[from] serde_json::Error),
    #[error("has format version {0}, and this release reads {FORMAT_VERSION}")]
    OtherVersion(u64),
}

/// `None` with no home, or for a port that is another one at each start.
pub fn path_for(config: &Config) -> Option<PathBuf> {
    let (host, port) = (&config.settings.host, config.port());
    let name = match host.ip().is_some_and(|ip| ip.is_unspecified()) {
        true => format!("{port}.json"),
        false => format!("{host}-{port}.json"),
    };
    let by_default = || {
        let named =
            std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|x| x.is_absolute());
        let states = named.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?;
        // A cluster's machines often share a home.
        let own = states.join(env!("CARGO_PKG_NAME")).join(gethostname::gethostname());
        (port != 0).then_some(own)
    };
    Some(config.settings.state_dir.clone().or_else(by_default)?.join(name))
}

pub fn read(path: &Path) -> Result<SavedState, ReadError> {
    use io::ErrorKind::{NotADirectory, NotFound};
    let bytes = match fs::read(path) {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => {
            return Ok(SavedState::default());
        }
        read => read.map_err(ReadError::Unreadable)?,
    };
    match serde_json::from_slice::<Versioned<()>>(&bytes)?.state_version {
        FORMAT_VERSION => Ok(serde_json::from_slice::<Versioned<SavedState>>(&bytes)?.state),
        other => Err(ReadError::OtherVersion(other)),
    }
}

/// Whenever the process or the machine stops, the file is the old one or the new one.
pub fn write(path: &Path, state: &SavedState) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let unfinished = path.with_extension("new");
    let mut file = File::create(&unfinished)?;
    file.write_all(&serde_json::to_vec_pretty(&Versioned {
        state_version: FORMAT_VERSION,
        state,
    })?)?;
    file.sync_all()?;
    fs::rename(unfinished, path)?;
    File::open(folder)?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every later release must open this file whole.
    #[test]
    fn format_version_1_is_read_whole() {
        let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/state-v1.json");
        let folder = tempfile::tempdir().unwrap();
        let copy = folder.path().join("more/state.json");
        write(&copy, &read(&stored).unwrap()).unwrap();
        let json =
            |path| serde_json::from_slice::<serde_json::Value>(&fs::read(path).unwrap()).unwrap();
        assert_eq!(json(copy), json(stored));
    }
}
