//! The effective settings, as a file that loads again.

use clap::{Arg, ArgAction, ArgMatches};
use toml::Value;

use super::tenant::TenantSettings;
use super::{Config, Settings, instances};

fn typed(text: &str) -> Value {
    let plain =
        text.parse().ok().filter(|value| matches!(value, Value::Integer(_) | Value::Boolean(_)));
    plain.unwrap_or_else(|| text.into())
}

fn line(arg: &Arg, config: &Config, matches: &ArgMatches) -> String {
    let key = arg.get_id().as_str();
    let raw = matches.get_raw(key).into_iter().flatten();
    let mut values: Vec<Value> = raw.map(|value| typed(&value.to_string_lossy())).collect();
    let value = match (key, values.last().and_then(Value::as_str)) {
        ("port", _) => Some(i64::from(config.port()).into()),
        _ if key.ends_with("_key") && key != "tls_key" && !values.is_empty() => {
            return format!("# {key} is set\n");
        }
        // A URL can carry a password or a token, so such a one is hidden as a key is.
        ("otlp_endpoint", Some(url)) if url.contains(['@', '?']) => {
            return format!("# {key} is set\n");
        }
        (_, Some(seconds)) if key.ends_with("_secs") => {
            seconds.parse::<f64>().ok().map(Value::from)
        }
        _ if matches!(arg.get_action(), ArgAction::Append) => Some(values.into()),
        _ => values.pop(),
    };
    value.map_or_else(|| format!("# {key} is not set\n"), |value| format!("{key} = {value}\n"))
}

pub fn as_toml(config: &Config, matches: &ArgMatches) -> String {
    let mut text = "config_version = 1\n".to_owned();
    text.extend(config.warnings().iter().map(|warning| format!("# Warning: {warning}\n")));
    let mut heading = None;
    for arg in Settings::command().get_arguments() {
        if arg.get_help_heading() != heading {
            heading = arg.get_help_heading();
            text += &format!("\n# {}\n", heading.unwrap_or_default());
        }
        text += &line(arg, config, matches);
    }
    text.extend(config.instances.iter().map(instances::as_toml));
    text.extend(config.tenants.iter().map(|tenant| tenant_table(&tenant.settings)));
    text
}

fn tenant_table(tenant: &TenantSettings) -> String {
    let TenantSettings { name, key_file, priority, weight, max_concurrent_requests, .. } = tenant;
    let key = match key_file {
        Some(path) => format!("key_file = {}", Value::from(&*path.to_string_lossy())),
        None => "# key is set".into(),
    };
    let limit = max_concurrent_requests.map(|most| format!("max_concurrent_requests = {most}\n"));
    format!(
        "\n[[tenant]]\nname = \"{name}\"\n{key}\npriority = {priority}\nweight = {weight}\n{}",
        limit.unwrap_or_default()
    )
}
