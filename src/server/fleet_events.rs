//! Turns changes of the fleet into the events of its timeline.

use std::collections::BTreeMap;
use std::time::Instant;

use super::Server;
use crate::health::Cause;
use crate::report::FleetEvent;

/// One dead instance can put out hundreds.
const MOST_PAIRS: usize = 16;

#[derive(Debug, PartialEq)]
struct Condition {
    text: String,
    is_fault: bool,
    /// What is said when its subject has no condition any more, and whether that is a fault.
    ending: (&'static str, bool),
}

/// The last condition of each subject.
#[derive(Default)]
pub struct FleetEvents(BTreeMap<String, Condition>);

fn conditions(server: &Server) -> BTreeMap<String, Condition> {
    let mut found = BTreeMap::new();
    let members = server
        .fleet
        .read(|fleet| Vec::from_iter(fleet.members().map(|x| (x.instance.clone(), x.state()))));
    for (instance, (state, reason)) in members {
        let is_hung = state == "serving" && server.placer.read(|x| x.health().is_hung(instance.id));
        let text = match reason {
            _ if is_hung => "makes no progress".into(),
            Some(reason) => format!("is {state}: {reason}"),
            None => format!("is {state}"),
        };
        let is_fault = is_hung || matches!(state, "down" | "unusable");
        let subject = format!("{} {}", instance.registration.role.name(), instance.name());
        found.insert(subject, Condition { text, is_fault, ending: ("is gone", true) });
    }
    let out: Vec<_> = server.placer.read(|x| {
        let pairs = x.health().pairs();
        if pairs.has_faults(false) {
            pairs.broken().filter(|x| x.cause != Cause::Unproven).take(MOST_PAIRS).collect()
        } else {
            Vec::new()
        }
    });
    for pair in out {
        let subject = format!("prefill {} and decode {}", pair.prefill.name(), pair.decode.name());
        let text = format!("are out: {}", pair.cause.summary());
        found.insert(
            subject,
            Condition { text, is_fault: true, ending: ("are no longer out", false) },
        );
    }
    let (text, is_fault) = match (server.stopping.get(), server.is_ready()) {
        (Some(_), _) => ("is stopping", false),
        (None, true) => ("is ready", false),
        (None, false) => ("has no usable pair", true),
    };
    found
        .insert("the proxy".into(), Condition { text: text.into(), is_fault, ending: ("", false) });
    found
}

impl FleetEvents {
    pub fn look(&mut self, server: &Server, now: Instant) {
        let before = std::mem::replace(&mut self.0, conditions(server));
        let ended = before.iter().filter(|(subject, _)| !self.0.contains_key(*subject));
        let changed = self.0.iter().filter(|(subject, x)| before.get(*subject) != Some(x));
        let events = ended
            .map(|(subject, x)| (subject, x.ending))
            .chain(changed.map(|(subject, x)| (subject, (&*x.text, x.is_fault))));
        let mut timeline = server.telemetry.timeline.lock();
        for (subject, (text, is_fault)) in events {
            timeline.record_event(FleetEvent { text: format!("{subject} {text}"), is_fault }, now);
        }
    }
}
