//! Lists the ids of a rewrite, so that another replica can make the same one.

use super::IdRewrite;

impl IdRewrite {
    /// Each id that an engine knows, and the one that takes its place, in the order of `with`.
    pub fn list(&self) -> Vec<(String, String)> {
        let text = |id: &[u8]| String::from_utf8_lossy(id).into_owned();
        self.pairs.iter().map(|(wire, public)| (text(wire), text(public))).collect()
    }
}
