//! Stage times by instance. An instance's series go when it leaves the fleet.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::series::{SECONDS, add};
use crate::fleet::{EngineKey, Instance};
use crate::moriio::Role;

type StageLabels = [(&'static str, String); 3];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Stage {
    Prefill,
    Handoff,
    Single,
}

impl Stage {
    fn name(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Handoff => "handoff",
            Self::Single => "single",
        }
    }
}

type Series = HashMap<(EngineKey, Role, Stage), (StageLabels, Histogram)>;

pub struct StageMetrics {
    family: Family<StageLabels, Histogram>,
    /// Saves making labels for each request.
    series: Mutex<Series>,
}

impl StageMetrics {
    pub fn new(registry: &mut Registry) -> Self {
        let family: Family<_, _> = Family::new_with_constructor(|| Histogram::new(SECONDS));
        let help = "Time that an instance took for a prefill, a handoff, or the first token of a single that it served alone";
        Self {
            family: add(registry, "instance_stage_seconds", help, family),
            series: Mutex::default(),
        }
    }

    pub fn observe(&self, instance: &Instance, stage: Stage, took: Duration) {
        let role = instance.registration.role;
        let mut series = self.series.lock();
        let (_, histogram) = series.entry((instance.key, role, stage)).or_insert_with(|| {
            let labels =
                [("role", role.name()), ("address", instance.name()), ("stage", stage.name())];
            let labels = labels.map(|(name, value)| (name, value.to_owned()));
            let histogram = self.family.get_or_create_owned(&labels);
            (labels, histogram)
        });
        histogram.observe(took.as_secs_f64());
    }

    pub fn retain(&self, is_member: impl Fn(EngineKey) -> bool) {
        self.series
            .lock()
            .retain(|(key, ..), (labels, _)| is_member(*key) || !self.family.remove(labels));
    }
}
