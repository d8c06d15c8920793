//! Takes flags and their values out of a command line, before clap sees it.
//!
//! No flag, here or in vllm-router, takes a separate value that starts with `--`. So a flag is
//! found without knowing the others.

use std::ffi::{OsStr, OsString};

use super::RouterError;
use super::table::Takes;

pub struct Words(pub Vec<OsString>);

/// The value that `word` joins to `flag` with `=`.
fn joined_value(word: &OsStr, flag: &str) -> Option<String> {
    word.to_string_lossy().strip_prefix(flag)?.strip_prefix('=').map(str::to_owned)
}

fn is_value(word: &OsString) -> bool {
    let text = word.to_string_lossy();
    !text.starts_with('-') || text.parse::<f64>().is_ok()
}

impl Words {
    pub fn has(&self, flag: &str) -> bool {
        self.0.iter().any(|word| word == flag || joined_value(word, flag).is_some())
    }

    /// Removes every use of `flag`. Returns the values of all of them, or `None` if it has none.
    pub fn take(
        &mut self,
        flag: &'static str,
        takes: Takes,
    ) -> Result<Option<Vec<String>>, RouterError> {
        if !self.has(flag) {
            return Ok(None);
        }
        let most = match takes {
            Takes::Nothing => 0,
            Takes::One => 1,
            Takes::List => usize::MAX,
        };
        let mut values = Vec::new();
        let mut words = std::mem::take(&mut self.0).into_iter().peekable();
        while let Some(word) = words.next() {
            if let Some(value) = joined_value(&word, flag) {
                if takes == Takes::Nothing {
                    return Err(RouterError::UnexpectedValue { flag });
                }
                values.push(value);
            } else if word == flag {
                let before = values.len();
                let following = std::iter::from_fn(|| words.next_if(is_value)).take(most);
                values.extend(following.map(|value| value.to_string_lossy().into_owned()));
                if takes == Takes::One && values.len() == before {
                    return Err(RouterError::MissingValue { flag });
                }
            } else {
                self.0.push(word);
            }
        }
        Ok(Some(values))
    }

    /// The value of each use of `flag`.
    pub fn values(&self, flag: &str) -> impl Iterator<Item = String> {
        self.0.iter().enumerate().filter_map(move |(at, word)| {
            let next = self.0.get(at + 1).filter(|_| word == flag);
            let next = next.map(|value| value.to_string_lossy().into_owned());
            next.or_else(|| joined_value(word, flag))
        })
    }

    /// The value of the last use of `flag`, which is the one that counts.
    pub fn value(&self, flag: &str) -> Option<String> {
        self.values(flag).last()
    }

    /// Whether two values follow some use of `flag`.
    pub fn has_list(&self, flag: &str) -> bool {
        self.0.windows(3).any(|words| words[0] == flag && words[1..].iter().all(is_value))
    }

    /// Replaces the value of each use of `flag` for which `change` gives another.
    pub fn change(&mut self, flag: &str, change: impl Fn(&str) -> Option<String>) {
        let mut follows_flag = false;
        for word in &mut self.0 {
            let changed = match joined_value(word, flag) {
                Some(value) => change(&value).map(|value| format!("{flag}={value}")),
                None => word.to_str().filter(|_| follows_flag).and_then(&change),
            };
            follows_flag = word == flag;
            if let Some(changed) = changed {
                *word = changed.into();
            }
        }
    }
}
