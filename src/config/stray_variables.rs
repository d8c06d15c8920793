//! Environment variables that look as if they were meant for the proxy, and set nothing.

use super::variables::{PREFIX, is_service_link, name_for};
use super::{ConfigError, Settings, file};

/// Variables of the command line that are no settings.
const OTHER_KEYS: [&str; 2] = ["config", "url"];
/// It guards a vLLM server, so one might expect it to guard the proxy.
const VLLM_API_KEY: &str = "VLLM_API_KEY";

/// It holds no value, as that may be a key.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StrayVariable {
    name: String,
    /// The key of the setting that it resembles.
    meant: Option<String>,
    /// It differs from that setting's variable by case, underscores and at most one letter.
    is_slip: bool,
}

fn letters(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).collect::<String>().to_ascii_lowercase()
}

impl StrayVariable {
    pub fn of_this_process() -> Vec<Self> {
        let settings = Settings::command();
        let keys = settings.get_arguments().map(|setting| setting.get_id().as_str());
        let keys: Vec<_> = keys.chain(OTHER_KEYS).collect();
        let judge = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Self::judge(name.to_str()?, &value.to_string_lossy(), &keys)
        };
        std::env::vars_os().filter_map(judge).collect()
    }

    fn judge(name: &str, value: &str, keys: &[&str]) -> Option<Self> {
        let stray = |meant: Option<&str>, is_slip| {
            Some(Self { name: name.into(), meant: meant.map(Into::into), is_slip })
        };
        if name == VLLM_API_KEY && !value.is_empty() {
            return stray(Some("api_key"), false);
        }
        let spelling = letters(name);
        if !spelling.starts_with("mor")
            || is_service_link(name, value)
            || keys.iter().any(|key| name_for(key) == name)
        {
            return None;
        }
        let distance = |key: &&str| strsim::osa_distance(&spelling, &letters(&name_for(key)));
        if let Some(key) = keys.iter().copied().min_by_key(distance).filter(|x| distance(x) <= 1) {
            return stray(Some(key), true);
        }
        match name.strip_prefix(PREFIX) {
            Some(key) => stray(file::nearest(key, keys.iter().copied()), false),
            // Launch scripts have MORIIO_ variables of their own, but none that holds a key.
            None if spelling == "moriioapikey" => stray(Some("api_key"), true),
            None => None,
        }
    }

    pub fn refuse_if_open(
        &self,
        settings: &Settings,
        requires_key: bool,
    ) -> Result<(), ConfigError> {
        let Some(key) = self.meant.as_deref().filter(|_| self.is_slip) else { return Ok(()) };
        let danger = match key {
            "api_key" | "api_key_file" if !requires_key => "clients would need no key",
            "allow_instance" if settings.allow_instance.is_empty() => {
                "any host of a private network could register"
            }
            _ => return Ok(()),
        };
        Err(ConfigError::MisspeltVariable { name: self.name.clone(), meant: name_for(key), danger })
    }

    /// The rest may well be a launch script's own.
    pub fn is_surely_a_mistake(&self) -> bool {
        self.is_slip
    }

    pub fn warning(&self, requires_key: bool, has_engine_key: bool) -> Option<String> {
        let name = self.name.escape_debug();
        let is_key = ["KEY", "TOKEN", "SECRET"].iter().any(|word| self.name.contains(word));
        let open = if is_key && !requires_key { ", and clients need no key" } else { "" };
        let cure = match self.meant.as_deref().map(name_for) {
            // The proxy often shares an environment with the engines.
            Some(_) if self.name == VLLM_API_KEY && has_engine_key => {
                return None;
            }
            Some(meant) => format!("did you mean {meant}?"),
            None => "`moriio-proxy config` lists the settings".into(),
        };
        Some(format!("the variable {name} is no setting, so it is ignored{open}; {cure}"))
    }
}
