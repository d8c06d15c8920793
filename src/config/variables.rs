//! The environment variables that stand for settings.

use clap::{Arg, Command};

use super::{ConfigError, Settings};

/// An empty variable counts as unset, and leaving one of these unset turns a check off.
const NEVER_EMPTY: [&str; 6] =
    ["api_key", "api_key_file", "admin_key", "admin_key_file", "allow_instance", "tls_cert"];

/// The toy proxy's name for `listen_backlog`.
const TOY_PROXY_BACKLOG: &str = "PROXY_LISTEN_BACKLOG";

pub const PREFIX: &str = "MORIIO_PROXY_";

pub fn name_for(key: &str) -> String {
    format!("{PREFIX}{}", key.to_uppercase())
}

/// Kubernetes sets these in every pod, for each Service whose name starts with moriio-proxy.
pub fn is_service_link(name: &str, value: &str) -> bool {
    let is_url = ["tcp://", "udp://", "sctp://"].iter().any(|scheme| value.starts_with(scheme));
    let names_a_port =
        name.split("_PORT_").skip(1).any(|x| x.starts_with(|x: char| x.is_numeric()));
    (name.ends_with("_PORT") && is_url)
        || names_a_port
        || name.ends_with("_SERVICE_HOST")
        || name.ends_with("_SERVICE_PORT")
        || name.contains("_SERVICE_PORT_")
}

/// The variable that sets `key` in this process, if one does.
fn variable_for(key: &str) -> Option<String> {
    let value = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    let own = name_for(key);
    match (key, value(&own)) {
        (_, Some(value)) if is_service_link(&own, &value) => None,
        (_, Some(_)) => Some(own),
        ("listen_backlog", None) => value(TOY_PROXY_BACKLOG).map(|_| TOY_PROXY_BACKLOG.into()),
        (_, None) => None,
    }
}

/// Makes each of `command`'s settings fall back on its variable when its flag is absent.
pub fn with_variables(command: Command) -> Command {
    let settings = Settings::command();
    command.mut_args(|arg: Arg| {
        let is_setting = settings.get_arguments().any(|setting| setting.get_id() == arg.get_id());
        match variable_for(arg.get_id().as_str()) {
            Some(variable) if is_setting => arg.env(variable).hide_env_values(true),
            _ => arg,
        }
    })
}

/// A secret that failed to be filled in leaves its variable empty, which must not open the proxy.
pub fn refuse_empty_security_variables() -> Result<(), ConfigError> {
    let is_empty = |name: &String| std::env::var_os(name).is_some_and(|value| value.is_empty());
    match NEVER_EMPTY.into_iter().map(name_for).find(is_empty) {
        Some(name) => Err(ConfigError::EmptyVariable(name)),
        None => Ok(()),
    }
}
