//! Merges flags, variables, the file and the defaults into a [`Config`].

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use clap::parser::ValueSource;
use clap::{ArgMatches, FromArgMatches};

use super::file::ConfigFile;
use super::settings::Layer;
use super::stray_variables::StrayVariable;
use super::{Config, ConfigError, RouterLine, Settings, VLLM_ROUTER_HOST, reloadable, show};

/// Where the settings come from. Flags and variables cannot change while a process runs, so their
/// values are kept. Files can, so only their paths are.
///
/// It holds keys as plain text, so it is not `Debug`.
#[derive(Clone)]
pub struct ConfigSources {
    flags_and_variables: Layer,
    file: Option<PathBuf>,
    /// Those of the subcommand that was run: `demo` has its own `host`.
    defaults: Layer,
    openai_key: Option<String>,
    router_line: RouterLine,
    stray_variables: Vec<StrayVariable>,
}

impl ConfigSources {
    /// `matches` must be those of a command that has [`Settings`] among its arguments.
    pub fn new(matches: &ArgMatches, file: Option<PathBuf>, router_line: RouterLine) -> Self {
        let mut flags_and_variables = Layer::new();
        let mut defaults = Layer::new();
        for setting in Settings::command().get_arguments() {
            let key = setting.get_id().as_str();
            let Some(values) = matches.get_raw(key) else { continue };
            let layer = match matches.value_source(key) {
                Some(ValueSource::DefaultValue) => &mut defaults,
                _ => &mut flags_and_variables,
            };
            layer.insert(key.to_owned(), values.map(OsString::from).collect());
        }
        if router_line.recognized {
            defaults.insert("host".into(), vec![VLLM_ROUTER_HOST.into()]);
        }
        let openai_key = std::env::var("OPENAI_API_KEY").ok();
        let stray_variables = StrayVariable::of_this_process();
        Self { flags_and_variables, file, defaults, openai_key, router_line, stray_variables }
    }

    /// Reads the config file and the key files as they are now.
    pub fn load(&self) -> Result<Arc<Config>, ConfigError> {
        let file = self.read_file()?;
        let (config, _as_written) = self.build(self.merge(&file), file)?;
        Ok(Arc::new(config))
    }

    /// What `load` would give, as a file that loads again, without keys.
    pub fn to_toml(&self) -> Result<String, ConfigError> {
        let file = self.read_file()?;
        let (config, as_written) = self.build(self.merge(&file), file)?;
        Ok(show::as_toml(&config, &as_written))
    }

    /// As `load`, but the settings that need a restart keep their `running` values. Also returns
    /// those of them that have changed.
    pub fn reload(&self, running: &Config) -> Result<(Config, Vec<&'static str>), ConfigError> {
        let file = self.read_file()?;
        let mut values = self.merge(&file);
        let need_restart = reloadable::keep_fixed(&mut values, &running.fixed);
        let (config, _as_written) = self.build(values, file)?;
        match running.lock_lost_in(&config) {
            Some(lock) => Err(ConfigError::LockLost(lock)),
            None => Ok((config, need_restart)),
        }
    }

    /// The `running` settings, with their key files as they are now.
    pub fn reload_keys(&self, running: &Config) -> Result<Config, ConfigError> {
        Config::new(
            running.settings.clone(),
            running.instances.clone(),
            running.tenants.iter().map(|tenant| tenant.settings.clone()).collect(),
            self.openai_key.clone(),
            self.router_line.clone(),
            self.stray_variables.clone(),
            running.fixed.clone(),
        )
    }

    fn read_file(&self) -> Result<ConfigFile, ConfigError> {
        Ok(self.file.as_deref().map(ConfigFile::read).transpose()?.unwrap_or_default())
    }

    fn merge(&self, file: &ConfigFile) -> Layer {
        let weakest_first = [&self.defaults, &file.values, &self.flags_and_variables];
        let mut values = Layer::new();
        weakest_first.into_iter().for_each(|layer| values.extend(layer.clone()));
        values
    }

    /// Also returns each setting as it was written, which its typed value no longer shows.
    fn build(&self, values: Layer, file: ConfigFile) -> Result<(Config, ArgMatches), ConfigError> {
        // Only clap can run a setting's parser, and it runs it on a default too. So each winning
        // value is made the default of a command that is then given no arguments.
        let command =
            Settings::command().mut_args(|setting| match values.get(setting.get_id().as_str()) {
                Some(values) => setting.default_values(values.clone()),
                None => setting,
            });
        let matches = command
            .try_get_matches_from([env!("CARGO_PKG_NAME")])
            .map_err(ConfigError::InvalidMerge)?;
        let settings = Settings::from_arg_matches(&matches).map_err(ConfigError::InvalidMerge)?;
        let config = Config::new(
            settings,
            file.instances,
            file.tenants,
            self.openai_key.clone(),
            self.router_line.clone(),
            self.stray_variables.clone(),
            reloadable::fixed_part(&values),
        )?;
        Ok((config, matches))
    }
}

#[cfg(test)]
mod tests {
    use std::fs::write;

    use tempfile::NamedTempFile;

    use super::*;

    fn sources(file: &NamedTempFile, flags: &[&str]) -> ConfigSources {
        let matches = Settings::command().no_binary_name(true).get_matches_from(flags);
        ConfigSources::new(&matches, Some(file.path().into()), RouterLine::default())
    }

    fn encodings(text: &str) -> [Vec<u8>; 4] {
        let marked = format!("\u{feff}{text}");
        [
            text.into(),
            marked.clone().into(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        ]
    }

    #[test]
    fn each_load_reads_the_file_again_and_flags_still_win() {
        let file = NamedTempFile::new().unwrap();
        let sources = sources(&file, &["--max-attempts=9"]);
        write(&file, "port = 1\nmax_attempts = 1").unwrap();
        assert_eq!(sources.load().unwrap().port(), 1);

        write(&file, "port = 2\nmax_attempts = 2").unwrap();
        let config = sources.load().unwrap();
        assert_eq!(config.port(), 2);
        assert_eq!(config.settings.max_attempts.get(), 9);

        write(&file, "port = 3\nmax_attempts = 'many'").unwrap();
        let error = sources.load().unwrap_err().to_string();
        assert!(error.contains("line 2, key `max_attempts`"), "{error}");

        write(&file, "config_version = 1").unwrap();
        assert_eq!(sources.load().unwrap().port(), crate::config::DEFAULT_PORT);
    }

    #[test]
    fn a_file_loads_in_each_encoding_and_in_no_other() {
        let file = NamedTempFile::new().unwrap();
        let sources = sources(&file, &[]);
        for bytes in encodings("# Café\r\nport = 9\r\n") {
            write(&file, bytes).unwrap();
            assert_eq!(sources.load().unwrap().port(), 9);
        }
        for bytes in [&b"# Caf\xe9\nport = 9"[..], b"\xff\xfe\x00\xd8"] {
            write(&file, bytes).unwrap();
            let error = sources.load().unwrap_err().to_string();
            assert!(error.ends_with("is not UTF-8 text; save it as UTF-8"), "{error}");
        }
    }

    #[test]
    fn each_load_reads_a_key_file_again_in_any_encoding() {
        let file = NamedTempFile::new().unwrap();
        write(&file, "config_version = 1").unwrap();
        let key_file = NamedTempFile::new().unwrap();
        let sources = sources(&file, &["--api-key-file", key_file.path().to_str().unwrap()]);
        for key in ["first", "second"] {
            for bytes in encodings(&format!("{key}\r\n")) {
                write(&key_file, bytes).unwrap();
                assert!(sources.load().unwrap().api_key.as_ref().unwrap().matches(key.as_bytes()));
            }
        }
        write(&key_file, b"\xe9").unwrap();
        assert!(matches!(sources.load(), Err(ConfigError::UnreadableKeyFile { .. })));
    }
}
