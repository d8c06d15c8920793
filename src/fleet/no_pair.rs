//! Why a request has no pair. Clients read this, so it names no address.

use super::{Fleet, Instance, Member, mismatch};
use crate::moriio::Role;

pub const ROLES: [Role; 2] = [Role::Prefill, Role::Decode];

pub const LOAD_ON_BOTH: &str = "load it on both roles, with --lora-modules or with one POST to the \
                                proxy's /v1/load_lora_adapter";
pub const NAME_ON_BOTH: &str = "give a prefill and a decode the same --served-model-name";

pub fn other(role: Role) -> Role {
    if role == Role::Prefill { Role::Decode } else { Role::Prefill }
}

fn may_serve(instance: &Instance, model: Option<&str>) -> bool {
    model.is_none_or(|name| instance.may_serve(name))
}

/// Its state's reason, and what to do about it.
pub fn explain(member: &Member) -> String {
    let cure = member.cure().map(|cure| format!("; {cure}"));
    member.state().1.unwrap_or_default() + &cure.unwrap_or_default()
}

/// `fault` is what keeps serving instances from working together, if anything does.
pub fn why_no_pair(fleet: &Fleet, model: Option<&str>, fault: Option<&str>) -> String {
    let able = |role| fleet.serving(role).filter(move |x| may_serve(x, model));
    let missing: Vec<_> = ROLES.into_iter().filter(|x| able(*x).next().is_none()).collect();
    let mismatched = || {
        let reason =
            able(Role::Prefill).find_map(|p| able(Role::Decode).find_map(|d| mismatch(p, d)));
        reason.map(|reason| format!("the prefill and decode instances cannot pair: {reason}"))
    };
    (model.and_then(|model| missing_model(fleet, &missing, model)))
        .or_else(|| missing_roles(fleet, &missing, model))
        .or(fault.map(Into::into))
        .or_else(mismatched)
        .unwrap_or_else(|| "the instances that were asked for are not serving".into())
}

/// For when the `missing` roles do serve, and none of their instances has ever listed `model`.
fn missing_model(fleet: &Fleet, missing: &[Role], model: &str) -> Option<String> {
    let lists_it = |role| fleet.of_role(role).any(|x| x.instance.model_names().any(|x| x == model));
    if missing.iter().any(|role| fleet.serving(*role).next().is_none() || lists_it(*role)) {
        return None;
    }
    let role = match *missing {
        [] => return None,
        [role] => role,
        _ => return Some("no serving instance has this model; see /v1/models".into()),
    };
    let is_adapter = fleet.serving(other(role)).any(|x| x.has_adapter(model));
    let (kind, cure) =
        if is_adapter { ("LoRA adapter", LOAD_ON_BOTH) } else { ("model", NAME_ON_BOTH) };
    let (role, other) = (role.name(), other(role).name());
    Some(format!("this {kind} is on a {other} instance and on no {role} instance; {cure}"))
}

pub(super) fn missing_roles(fleet: &Fleet, roles: &[Role], model: Option<&str>) -> Option<String> {
    let line = |who: &str, cause: &str| format!("no {who} instance is serving ({cause})");
    let causes: Vec<_> = roles.iter().map(|x| (x.name(), absence(fleet, *x, model))).collect();
    match &causes[..] {
        [] => None,
        [(_, first), (_, second)] if first == second => Some(line("prefill or decode", first)),
        _ => {
            let lines: Vec<_> = causes.iter().map(|(role, cause)| line(role, cause)).collect();
            Some(lines.join(", and "))
        }
    }
}

fn absence(fleet: &Fleet, role: Role, model: Option<&str>) -> String {
    if let Some(idle) = fleet.members().find(|x| x.may_be(role) && may_serve(&x.instance, model)) {
        return format!("one is {}: {}", idle.state().0, explain(idle));
    }
    if let Some(why) = &fleet.dropped_pings {
        return format!("none could register: {why}");
    }
    if fleet.gone.roles().any(|gone| gone == role) {
        return "one has died or stopped".into();
    }
    let ports = "check proxy_ip and proxy_ping_port";
    if fleet.members().next().is_none() {
        return format!("none has registered; {ports} on the engines");
    }
    let kv_role = if role == Role::Prefill { "kv_producer" } else { "kv_consumer" };
    format!("none has registered; start one with kv_role {kv_role}, or {ports} on it")
}
