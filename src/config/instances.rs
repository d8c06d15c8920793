//! The `[[instance]]` tables. One with a `role` stands in for a ping, and is checked as one is.

use std::num::NonZeroU32;
use std::ops::Range;

use toml::{Spanned, Value};

use crate::fleet::InstanceSettings;
use crate::moriio::{
    Expected, Host, HttpAddress, KvAddress, MAX_NODES, Mode, Registration, Role, parallel_size,
    port,
};

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InstanceTable {
    address: HttpAddress,
    #[serde(default)]
    hosts: Vec<Host>,
    usable_dp_ranks: Option<NonZeroU32>,
    role: Option<Spanned<Value>>,
    mode: Option<Spanned<Value>>,
    handshake_port: Option<Spanned<Value>>,
    notify_port: Option<Spanned<Value>>,
    tp_size: Option<Spanned<Value>>,
    dp_size: Option<Spanned<Value>>,
}

#[derive(Debug, thiserror::Error)]
pub enum InstanceProblem {
    #[error("a second [[instance]] for {0}")]
    Repeated(HttpAddress),
    #[error(
        "this [[instance]] lacks `{0}`; an engine that does not ping needs role, mode, \
         handshake_port, notify_port and tp_size"
    )]
    MissingKey(&'static str),
    #[error("this [[instance]] has more than {MAX_NODES} hosts")]
    TooManyHosts,
    #[error(transparent)]
    InvalidValue(Expected),
}

/// With the part of the file that it is about.
type Mistake = (Range<usize>, InstanceProblem);

fn role(text: &str) -> Result<Role, Expected> {
    let mut roles = [Role::Prefill, Role::Decode].into_iter();
    let named = roles.find(|role| role.name().eq_ignore_ascii_case(text));
    named.ok_or(Expected("\"prefill\" or \"decode\""))
}

fn mode(text: &str) -> Result<Mode, Expected> {
    let mut modes = [Mode::Read, Mode::Write].into_iter();
    let named = modes.find(|mode| mode.name().eq_ignore_ascii_case(text));
    named.ok_or(Expected("\"READ\" or \"WRITE\""))
}

/// A number may be quoted, as it often is in the engine's `kv_connector_extra_config`.
fn parse<T>(value: &Spanned<Value>, parser: fn(&str) -> Result<T, Expected>) -> Result<T, Mistake> {
    let parsed = match value.get_ref() {
        Value::String(text) => parser(text),
        other => parser(&other.to_string()),
    };
    parsed.map_err(|expected| (value.span(), InstanceProblem::InvalidValue(expected)))
}

impl InstanceTable {
    /// `None` for a table that only adds to a ping.
    fn listing(&self, header: Range<usize>) -> Result<Option<Registration>, Mistake> {
        let required = [
            ("role", &self.role),
            ("mode", &self.mode),
            ("handshake_port", &self.handshake_port),
            ("notify_port", &self.notify_port),
            ("tp_size", &self.tp_size),
        ];
        if self.dp_size.is_none() && required.iter().all(|(_, value)| value.is_none()) {
            return Ok(None);
        }
        if self.hosts.len() > MAX_NODES {
            return Err((header, InstanceProblem::TooManyHosts));
        }
        let [role_name, mode_name, handshake, notify, tp_size] = required.map(|(key, value)| {
            value.as_ref().ok_or_else(|| (header.clone(), InstanceProblem::MissingKey(key)))
        });
        let tp_size = tp_size?;
        let registration = Registration {
            role: parse(role_name?, role)?,
            mode: parse(mode_name?, mode)?,
            http: self.address.clone(),
            kv: KvAddress {
                host: self.hosts.first().unwrap_or(&self.address.host).clone(),
                handshake: parse(handshake?, port)?,
                notify: parse(notify?, port)?,
            },
            tp_size: parse(tp_size, parallel_size)?,
            dp_size: self.dp_size.as_ref().map_or(Ok(1), |size| parse(size, parallel_size))?,
            node_hosts: Vec::new(),
            legacy: false,
        };
        registration
            .check_ports()
            .map_err(|expected| (tp_size.span(), InstanceProblem::InvalidValue(expected)))?;
        Ok(Some(registration))
    }
}

pub fn check(tables: Vec<Spanned<InstanceTable>>) -> Result<Vec<InstanceSettings>, Mistake> {
    let mut instances: Vec<InstanceSettings> = Vec::new();
    for table in tables {
        let header = table.span();
        let table = table.into_inner();
        if instances.iter().any(|earlier| earlier.address == table.address) {
            return Err((header, InstanceProblem::Repeated(table.address)));
        }
        instances.push(InstanceSettings {
            listing: table.listing(header)?,
            address: table.address,
            hosts: table.hosts,
            usable_dp_ranks: table.usable_dp_ranks,
        });
    }
    Ok(instances)
}

pub fn as_toml(instance: &InstanceSettings) -> String {
    let hosts = Value::from(instance.hosts.iter().map(Host::as_str).collect::<Vec<_>>());
    let mut text = format!("\n[[instance]]\naddress = \"{}\"\nhosts = {hosts}\n", instance.address);
    text.extend(instance.usable_dp_ranks.map(|ranks| format!("usable_dp_ranks = {ranks}\n")));
    if let Some(Registration { role, mode, kv, tp_size, dp_size, .. }) = &instance.listing {
        text += &format!("role = \"{}\"\nmode = \"{}\"\n", role.name(), mode.name());
        text += &format!("handshake_port = {}\nnotify_port = {}\n", kv.handshake, kv.notify);
        text += &format!("tp_size = {tp_size}\ndp_size = {dp_size}\n");
    }
    text
}
