//! Translates one vllm-router command line.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::Path;

use super::RouterError;
use super::table::{FLAGS, Fate, POLICIES, POLICY_FLAGS, REFUSED_VALUES, Takes};
use super::words::Words;

/// Settings here that only a line written for vllm-router has.
const ROUTER_ONLY_SETTINGS: [&str; 6] = [
    "--vllm-pd-disaggregation",
    "--vllm-discovery-address",
    "--kv-connector",
    "--prefill",
    "--decode",
    "--intra-node-data-parallel-size",
];

/// Flags that both programs have, with different meanings.
pub const DIFFERENT_MEANINGS: [(&str, &str); 4] = [
    (
        "--api-key",
        "clients must present it too. For a key that only engines get, use --engine-api-key",
    ),
    (
        "--service-discovery-port",
        "it is the port that engines ping, unless --vllm-discovery-address is set, and not the pods' HTTP port",
    ),
    (
        "--max-concurrent-requests",
        "a stream counts until it ends, and past the limit the answer is 429 at once",
    ),
    (
        "--queue-timeout-secs",
        "it limits how long the queue for the engines may stand still, and not one request's wait",
    ),
];

/// As in vLLM, the last use of a flag wins. With these, that locks someone out.
const KEY_FLAGS: [(&str, &str); 3] = [
    ("--api-key", SEVERAL_KEYS),
    ("--admin-key", "give it once"),
    ("--engine-api-key", "give it once, and give all engines that key"),
];
const COMMA_LISTS: [&str; 3] = ["--allow-instance", "--peer", "--cors-origin"];
const SEVERAL_KEYS: &str = "for several keys, give each a [[tenant]] table in --config";

const KEY_VALIDATION: &str = "API_KEY_VALIDATION_URLS";

/// What there is to say about a command line. It holds no value from the line, so no secret.
#[derive(Debug, Clone, Default)]
pub struct RouterLine {
    /// Whether the line was written for vllm-router.
    pub recognized: bool,

    pub warnings: Vec<String>,
    /// Warnings of keys that a later flag has replaced.
    pub dropped_keys: Vec<String>,
}

impl RouterLine {
    /// `args` starts with the program's name. Returns them as clap is to see them.
    pub fn translate(mut args: Vec<OsString>) -> Result<(Vec<OsString>, Self), RouterError> {
        let first_flag = match args.get(1).map(|first| first.to_string_lossy()) {
            Some(first) if first == "config" => 2,
            Some(first) if first == "serve" => return Err(RouterError::Serve),
            Some(first) if !first.starts_with('-') => return Ok((args, Self::default())),
            _ => args.len().min(1),
        };
        let mut words = Words(args.split_off(first_flag));
        let program = args.first().and_then(|path| Path::new(path).file_name());
        let mut line = Self {
            recognized: program.is_some_and(|name| name == "vllm-router")
                || ROUTER_ONLY_SETTINGS.iter().any(|flag| words.has(flag)),

            ..Self::default()
        };
        refuse_values(&words)?;
        line.check_lists(&words, first_flag == 2)?;
        args.extend(line.take_flags(&mut words)?);
        line.rename_policies(&mut words);
        if line.recognized {
            refuse_key_validation()?;
            line.adapt_shared_flags(&mut words)?;
            line.warn_of_differences(&words);
        }
        args.append(&mut words.0);
        Ok((args, line))
    }

    /// With `takes_file`, a word after a value may be the file that `config` is to check.
    fn check_lists(&mut self, words: &Words, takes_file: bool) -> Result<(), RouterError> {
        if let Some(flag) = COMMA_LISTS.into_iter().find(|x| words.has_list(x) && !takes_file) {
            let cure = "join several with commas, or repeat the flag";
            return Err(RouterError::SpacedList { flag: flag.into(), cure });
        }
        for (key_flag, cure) in KEY_FLAGS {
            for flag in [key_flag.to_owned(), format!("{key_flag}-file")] {
                if words.has_list(&flag) && !takes_file {
                    return Err(RouterError::SpacedList { flag, cure });
                }
                let last = words.value(&flag);
                if words.values(&flag).any(|value| Some(value) != last) {
                    self.dropped_keys.push(format!(
                        "{flag} is given more than once, and only the last counts; {cure}"
                    ));
                }
            }
        }
        Ok(())
    }

    fn warn_idle(&mut self, flag: &str, reason: &str) {
        self.warnings.push(format!("{flag} has no effect: {reason}"));
    }

    /// Removes the flags that only vllm-router has. Returns those of ours that they become.
    fn take_flags(&mut self, words: &mut Words) -> Result<Vec<OsString>, RouterError> {
        let mut ours = Vec::new();
        let mut set_by = HashMap::new();
        for (flags, fate) in FLAGS {
            for &(flag, takes) in *flags {
                let Some(values) = words.take(flag, takes)? else { continue };
                self.recognized = true;
                match *fate {
                    Fate::Idle(reason) => self.warn_idle(flag, reason),
                    _ if takes == Takes::List && values.is_empty() => {
                        self.warn_idle(flag, "its list is empty, which here means none");
                    }
                    Fate::Refused(reason) => return Err(RouterError::RefusedFlag { flag, reason }),
                    Fate::Mapped { to, convert } => {
                        let winner =
                            if words.has(to) { to } else { *set_by.entry(to).or_insert(flag) };
                        if winner == flag {
                            let values = convert(&values)
                                .map_err(|reason| RouterError::InvalidValue { flag, reason })?;
                            ours.extend(values.iter().map(|value| format!("{to}={value}").into()));
                        } else {
                            self.warn_idle(flag, &format!("{winner} takes its place"));
                        }
                    }
                }
            }
        }
        Ok(ours)
    }

    fn rename_policies(&mut self, words: &mut Words) {
        for flag in POLICY_FLAGS {
            for (theirs, ours) in POLICIES {
                if words.value(flag).is_some_and(|name| name == theirs) {
                    self.recognized = true;
                    self.warnings
                        .push(format!("{flag} {theirs} is taken as {ours}, the nearest here"));
                }
                words.change(flag, |name| (name == theirs).then(|| ours.into()));
            }
        }
    }

    /// Values that vllm-router takes, and that the settings of the same names do not.
    fn adapt_shared_flags(&mut self, words: &mut Words) -> Result<(), RouterError> {
        // ZMQ's name for every interface.
        words.change("--vllm-discovery-address", |address| {
            address.strip_prefix("*:").map(|port| format!("0.0.0.0:{port}"))
        });
        if words.value("--queue-timeout-secs").is_some_and(|seconds| seconds == "0") {
            words.take("--queue-timeout-secs", Takes::One)?;
            self.warn_idle("--queue-timeout-secs 0", "it would fail every request that waits");
        }
        Ok(())
    }

    fn warn_of_differences(&mut self, words: &Words) {
        for (flag, meaning) in DIFFERENT_MEANINGS.iter().filter(|(flag, _)| words.has(flag)) {
            self.warnings.push(format!("{flag} differs from vllm-router's: {meaning}"));
        }
    }
}

/// vllm-router also takes its variables from a `.env` file, in its folder or one above.
fn refuse_key_validation() -> Result<(), RouterError> {
    let in_file = || {
        let mut variables = dotenvy::dotenv_iter().into_iter().flatten().flatten();
        variables.find(|(name, _)| name == KEY_VALIDATION).map(|(_, urls)| urls.into())
    };
    match std::env::var_os(KEY_VALIDATION).or_else(in_file).filter(|urls| !urls.is_empty()) {
        Some(_) => Err(RouterError::RefusedFlag {
            flag: KEY_VALIDATION,
            reason: "no outside service is asked about keys, so anyone would be let in. Unset it, \
                     in a .env file too, and use --api-key",
        }),
        None => Ok(()),
    }
}

fn refuse_values(words: &Words) -> Result<(), RouterError> {
    for (flag, refused, reason) in REFUSED_VALUES {
        if words.value(flag).is_some_and(|value| value == refused) {
            return Err(RouterError::RefusedValue { flag, value: refused, reason });
        }
    }
    Ok(())
}
