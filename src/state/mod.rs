//! Keeps drains, handshakes and failed pairs in a file, so that they outlast the process.

mod file;
mod keeper;

pub use file::path_for;
pub use keeper::Keeper;
