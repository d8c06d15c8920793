//! The TOML file. Its values go through the flags' parsers, so all three sources take the same.

use std::collections::BTreeMap;
use std::error::Error;
use std::ffi::OsString;
use std::path::Path;

use clap::error::ContextKind;
use clap::{Arg, ArgAction, Command};
use toml::{Spanned, Value};

use super::instances::{self, InstanceTable};
use super::mistake::{FORMAT_VERSION, FileMistake, FileProblem, MOST_TENANTS};
use super::settings::Layer;
use super::tenant::TenantSettings;
use super::text::{self, TextError};
use super::{ConfigError, Settings};
use crate::fleet::InstanceSettings;

/// The Jaro-Winkler similarity above which an unknown key is taken for a misspelt one.
const MISSPELLING_SIMILARITY: f64 = 0.85;

#[derive(Debug, Default)]
pub struct ConfigFile {
    pub values: Layer,
    pub instances: Vec<InstanceSettings>,
    pub tenants: Vec<TenantSettings>,
}

#[derive(serde::Deserialize)]
struct Tables {
    #[serde(default)]
    instance: Vec<Spanned<InstanceTable>>,
    #[serde(default)]
    tenant: Vec<Spanned<TenantSettings>>,
}

/// Runs a setting's parser on one value at a time, so that a refusal can be traced to its line.
struct ValueChecker(Command);

impl ValueChecker {
    fn new(settings: &Command) -> Self {
        let parsers = settings.get_arguments().map(|setting| {
            let key = setting.get_id();
            Arg::new(key).long(key.to_string()).value_parser(setting.get_value_parser().clone())
        });
        Self(Command::new("file").no_binary_name(true).args(parsers))
    }

    fn check(&mut self, setting: &Arg, value: &str) -> Result<(), FileProblem> {
        let flag = format!("--{}={value}", setting.get_id());
        let Err(mut error) = self.0.try_get_matches_from_mut([flag]) else { return Ok(()) };
        if error.source().is_none() {
            let choices = setting.get_possible_values();
            let names = choices.iter().map(|choice| choice.get_name().to_owned());
            return Err(FileProblem::NotAChoice(names.collect()));
        }
        // The error carries the refused value, which may be a key.
        error.remove(ContextKind::InvalidValue);
        Err(FileProblem::InvalidValue(error))
    }
}

/// `value` as it would be written after the setting's flag, once for each element of a list.
fn flag_values(
    value: &Value,
    setting: &Arg,
    checker: &mut ValueChecker,
) -> Result<Vec<OsString>, FileProblem> {
    let scalar = |value: &Value| match value {
        Value::String(text) => Ok(text.clone()),
        Value::Integer(_) | Value::Boolean(_) => Ok(value.to_string()),
        // As a number, version 0.30 would be read as 0.3.
        Value::Float(_) if setting.get_id() != "engine_version" => Ok(value.to_string()),
        _ => Err(FileProblem::WrongType(value.type_str())),
    };
    let values = match (value, setting.get_action()) {
        (Value::Array(items), ArgAction::Append) => items.iter().map(scalar).collect(),
        (Value::Array(_) | Value::Table(_), _) => Err(FileProblem::NotSingle),
        _ => scalar(value).map(|one| vec![one]),
    }?;
    for value in &values {
        checker.check(setting, value)?;
    }
    Ok(values.into_iter().map(OsString::from).collect())
}

/// The one of `names` that `key` is likely to be a misspelling of.
pub fn nearest<'a>(key: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let wanted = key.to_lowercase().replace('-', "_");
    let similarity = |name: &str| strsim::jaro_winkler(&wanted, name);
    let nearest = names.max_by(|a, b| similarity(a).total_cmp(&similarity(b)));
    nearest.filter(|name| similarity(name) > MISSPELLING_SIMILARITY)
}

fn unknown_key(key: &str, settings: &Command) -> FileProblem {
    match nearest(key, settings.get_arguments().map(|setting| setting.get_id().as_str())) {
        Some(name) => FileProblem::MisspeltKey { nearest: name.into() },
        None => FileProblem::UnknownKey,
    }
}

impl ConfigFile {
    pub fn read(path: &Path) -> Result<Self, ConfigError> {
        let text = text::read(path).map_err(|error| match error {
            TextError::Unreadable(source) => {
                ConfigError::UnreadableFile { path: path.into(), source }
            }
            TextError::Undecodable => ConfigError::UndecodableFile { path: path.into() },
        })?;
        // A file is empty while it is being written, or if its template failed. The defaults ask for no key.
        if text.trim().is_empty() {
            return Err(ConfigError::EmptyFile(path.into()));
        }
        Self::parse(&text).map_err(|mistake| ConfigError::InvalidFile {
            path: path.into(),
            source: Box::new(mistake),
        })
    }

    fn parse(text: &str) -> Result<Self, FileMistake> {
        let values = parse_values(text)?;
        let tables: Tables =
            toml::from_str(text).map_err(|error| FileMistake::from_toml(text, error))?;
        let instances = instances::check(tables.instance).map_err(|(span, problem)| {
            FileMistake::at(text, span, FileProblem::Instance(problem))
        })?;
        let tenants = check_tenants(text, tables.tenant)?;
        Ok(Self { values, instances, tenants })
    }
}

fn parse_values(text: &str) -> Result<Layer, FileMistake> {
    let entries: BTreeMap<Spanned<String>, Value> =
        toml::from_str(text).map_err(|error| FileMistake::from_toml(text, error))?;
    let settings = Settings::command();
    let mut checker = ValueChecker::new(&settings);
    let mut layer = Layer::new();
    for (key, value) in &entries {
        let setting = settings.get_arguments().find(|setting| setting.get_id() == key.get_ref());
        let values = match (key.get_ref().as_str(), setting) {
            ("instance" | "tenant", _) => continue,
            ("config_version", _) if value.as_integer() == Some(FORMAT_VERSION) => continue,
            ("config_version", _) => Err(FileProblem::OtherVersion),
            (_, Some(setting)) => flag_values(value, setting, &mut checker),
            (name, None) if value.is_table() => Err(FileProblem::UnknownTable(name.into())),
            (name, None) => Err(unknown_key(name, &settings)),
        };
        let values = values.map_err(|problem| FileMistake::at(text, key.span(), problem))?;
        if !values.is_empty() {
            layer.insert(key.get_ref().clone(), values);
        }
    }
    Ok(layer)
}

fn check_tenants(
    text: &str,
    tables: Vec<Spanned<TenantSettings>>,
) -> Result<Vec<TenantSettings>, FileMistake> {
    let mut tenants: Vec<TenantSettings> = Vec::new();
    for table in tables {
        let TenantSettings { name, key, key_file, .. } = table.get_ref();
        let problem = if tenants.len() == MOST_TENANTS {
            FileProblem::TooManyTenants
        } else if tenants.iter().any(|earlier| earlier.name == *name) {
            FileProblem::RepeatedTenant(name.to_string())
        } else if key.is_some() == key_file.is_some() {
            FileProblem::TenantKeys
        } else {
            tenants.push(table.into_inner());
            continue;
        };
        return Err(FileMistake::at(text, table.span(), problem));
    }
    Ok(tenants)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_has_its_line_and_key() {
        for (text, expected) in [
            (
                "\nmax-attempts = 2",
                "line 2, key `max-attempts`: unknown key; did you mean `max_attempts`?",
            ),
            ("port = 70000", "line 1, key `port`: 70000 is not in"),
            ("policy = 'best'", "line 1, key `policy`: expected one of cache_aware,"),
            ("host = localhost", "line 1, key `host`:"),
            ("engine_version = 0.30", "line 1, key `engine_version`: expected a string"),
            ("[server]\nport = 1", "line 1: unknown table `server`"),
            ("[[instance]]\naddress = 'a:1'\nport = 1", "line 3, key `port`: unknown field"),
            (
                "config_version = 2",
                "line 1, key `config_version`: this release reads `config_version = 1`",
            ),
            ("port = 1\rhost = 'a'\r", "line 1, key `port`: carriage return"),
            ("# Port\rport = 1\r", "line 1: carriage return"),
        ] {
            let error = ConfigFile::parse(text).unwrap_err().to_string();
            assert!(error.starts_with(expected), "{error}");
        }
    }

    #[test]
    fn a_key_on_a_malformed_line_is_not_shown() {
        for line in ["api_key: \"c2VjcmV0cw==\"", "c2VjcmV0cw=="] {
            let message = ConfigFile::parse(line).unwrap_err().to_string();
            assert!(message.starts_with("line 1") && !message.contains("c2Vj"), "{message}");
        }
    }

    #[test]
    fn a_bad_key_is_not_shown() {
        for text in ["api_key = 'hunter2é'", "api_key = hunter2"] {
            let error = ConfigFile::parse(text).unwrap_err();
            assert!(!format!("{error} {error:?}").contains("hunter2"), "{error:?}");
        }
    }
}
