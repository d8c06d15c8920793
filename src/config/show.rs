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
    let mut text = format!("\n[[tenant]]\nname = \"{}\"\n", tenant.name);
    for (name, key, file) in [
        ("key", &tenant.key, &tenant.key_file),
        ("second_key", &tenant.second_key, &tenant.second_key_file),
    ] {
        text.extend(
            file.iter()
                .map(|path| format!("{name}_file = {}\n", Value::from(&*path.to_string_lossy()))),
        );
        text.extend(key.iter().map(|_| format!("# {name} is set\n")));
    }
    text += &format!("priority = {}\nweight = {}\n", tenant.priority, tenant.weight);
    for (name, value) in [
        ("max_concurrent_requests", tenant.max_concurrent_requests.map(|x| x.to_string())),
        ("max_tokens_per_minute", tenant.max_tokens_per_minute.map(|x| x.to_string())),
        ("target_ttft_ms", tenant.target_ttft_ms.map(|x| x.to_string())),
        ("target_tpot_ms", tenant.target_tpot_ms.map(|x| x.to_string())),
    ] {
        text.extend(value.map(|value| format!("{name} = {value}\n")));
    }
    text
}
