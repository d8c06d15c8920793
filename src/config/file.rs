//! The TOML file. Its values become the flags' defaults, so one parser checks all three sources.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use clap::{Arg, ArgAction, Command};
use toml::{Spanned, Value};

use crate::fleet::InstanceSettings;

const FORMAT_VERSION: i64 = 1;

#[derive(Debug, Default)]
pub struct ConfigFile {
    /// Each key's value, as it would be written after its flag.
    pub values: BTreeMap<String, Vec<String>>,
    pub instances: Vec<InstanceSettings>,
}

#[derive(serde::Deserialize)]
struct Tables {
    #[serde(default)]
    instance: Vec<Spanned<InstanceSettings>>,
}

/// Windows tools save with a byte order mark, and PowerShell in UTF-16.
fn decode(bytes: &[u8]) -> Option<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    }
}

fn flag_values(value: &Value, arg: &Arg) -> Result<Vec<String>, String> {
    let scalar = |value: &Value| match value {
        Value::String(text) => Ok(text.clone()),
        Value::Integer(_) | Value::Boolean(_) => Ok(value.to_string()),
        // As a number, version 0.30 would be read as 0.3.
        Value::Float(_) if arg.get_id() != "engine_version" => Ok(value.to_string()),
        _ => Err(format!("expected a string, found {}", value.type_str())),
    };
    let values = match (value, arg.get_action()) {
        (Value::Array(items), ArgAction::Append) => items.iter().map(scalar).collect(),
        (Value::Array(_) | Value::Table(_), _) => Err("expected a single value".into()),
        _ => scalar(value).map(|one| vec![one]),
    }?;
    for value in &values {
        let alone = Command::new("file")
            .arg(Arg::new("value").long("value").value_parser(arg.get_value_parser().clone()));
        if let Err(error) = alone.try_get_matches_from(["file".into(), format!("--value={value}")])
        {
            // Not clap's own message, which would show the value, and that may be a key.
            let names: Vec<_> =
                arg.get_possible_values().iter().map(|x| x.get_name().to_owned()).collect();
            let cause = std::error::Error::source(&error).map(ToString::to_string);
            return Err(cause.unwrap_or_else(|| format!("expected one of {}", names.join(", "))));
        }
    }
    Ok(values)
}

fn unknown_key(key: &str, settings: &Command) -> String {
    let wanted = key.to_lowercase().replace('-', "_");
    let names = settings.get_arguments().map(|arg| arg.get_id().as_str());
    let scored = names.map(|name| (strsim::jaro_winkler(&wanted, name), name));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)).filter(|(score, _)| *score > 0.85) {
        Some((_, name)) => format!("unknown key; did you mean `{name}`?"),
        None => "unknown key; `moriio-proxy config` lists them all".into(),
    }
}

impl ConfigFile {
    /// `settings` has one argument for each key.
    pub fn read(path: &Path, settings: &Command) -> Result<Self, String> {
        let name = path.display();
        let bytes = std::fs::read(path).map_err(|error| format!("cannot read {name}: {error}"))?;
        let text =
            decode(&bytes).ok_or_else(|| format!("{name} is not UTF-8 text; save it as UTF-8"))?;
        Self::parse(&text, settings).map_err(|error| format!("{name}, {error}"))
    }

    fn parse(text: &str, settings: &Command) -> Result<Self, String> {
        let at = |span: Range<usize>, problem: &str| {
            let before = text.get(..span.start).unwrap_or_default();
            let line =
                text[before.rfind('\n').map_or(0, |end| end + 1)..].split(['\r', '\n']).next();
            let key = line.and_then(|line| line.split_once('=')).map(|(key, _)| key.trim());
            let key = key.map(|key| format!(", key `{key}`")).unwrap_or_default();
            format!("line {}{key}: {problem}", before.matches('\n').count() + 1)
        };
        let syntax = |error: toml::de::Error| at(error.span().unwrap_or(0..0), error.message());
        let entries: BTreeMap<Spanned<String>, Value> = toml::from_str(text).map_err(syntax)?;
        let mut file = Self::default();
        for (key, value) in &entries {
            let arg = settings.get_arguments().find(|arg| arg.get_id() == key.get_ref());
            let values = match (key.get_ref().as_str(), arg) {
                ("instance", _) => continue,
                ("config_version", _) if value.as_integer() == Some(FORMAT_VERSION) => continue,
                ("config_version", _) => {
                    Err(format!("this release reads `config_version = {FORMAT_VERSION}`"))
                }
                (_, Some(arg)) => flag_values(value, arg),
                (name, None) if value.is_table() => {
                    Err(format!("unknown table `{name}`; keys go at the top level"))
                }
                (name, None) => Err(unknown_key(name, settings)),
            };
            file.values
                .insert(key.get_ref().clone(), values.map_err(|problem| at(key.span(), &problem))?);
        }
        for table in toml::from_str::<Tables>(text).map_err(syntax)?.instance {
            let address = &table.get_ref().address;
            if file.instances.iter().any(|earlier| earlier.address == *address) {
                return Err(at(table.span(), &format!("a second [[instance]] for {address}")));
            }
            file.instances.push(table.into_inner());
        }
        Ok(file)
    }
}

#[cfg(test)]
mod tests {
    use clap::Args;

    use super::*;
    use crate::config::Settings;

    fn parse(text: &str) -> Result<ConfigFile, String> {
        ConfigFile::parse(text, &Settings::augment_args(Command::new("test")))
    }

    #[test]
    fn marks_and_line_endings_do_not_matter() {
        let utf16: Vec<u8> =
            "\u{feff}port = 9\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [&b"\xef\xbb\xbfport = 9\r\n"[..], &utf16] {
            assert_eq!(parse(&decode(bytes).unwrap()).unwrap().values["port"], ["9"]);
        }
    }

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
            let error = parse(text).unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
    }

    #[test]
    fn a_bad_key_is_not_shown() {
        assert!(!parse("api_key = 'hunter2é'").unwrap_err().contains("hunter2"));
    }
}
