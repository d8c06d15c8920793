//! How full each role of each model is at one moment, and what requests wait for.
//!
//! `docs/benchmarking.md` defines "full" for operators.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::time::Duration;

use super::meter::TokenCounts;
use crate::schedule::GenerationSums;

const SEVERALFOLD: f64 = 4.0;

/// The instances of one role that serve.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RoleSize {
    pub instances: u64,
    pub nodes: u64,
    pub gpus: u64,
}

/// The load of one role over some time. Each `f64` is multiplied by the seconds that it lasted.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct RoleLoad {
    /// Those that can take work.
    pub ranks: f64,
    /// A rank that is half full counts as half of one.
    pub full_ranks: f64,
    /// Sequences that engines of this role have, less `waiting_in_engines`.
    pub served: f64,
    pub waiting_in_proxy: f64,
    /// Only a decode's: all that a prefill has been sent counts as served.
    pub waiting_in_engines: f64,
    pub tokens: TokenCounts,
    pub generation: GenerationSums,
    /// The latest word on the seconds that a token takes with no load.
    pub floor: Option<f64>,
}

impl RoleLoad {
    /// From 0 to 1.
    pub fn fullness(&self) -> f64 {
        if self.ranks > 0.0 { self.full_ranks / self.ranks } else { 0.0 }
    }

    /// The share of a token's time that is due to load, which is also the share of the time that load takes.
    pub fn load_share(&self) -> Option<f64> {
        Some((1.0 - self.floor? / self.generation.tpot()?).max(0.0))
    }

    /// Its load, as a share of that at which a token takes `target`, or else is slowed severalfold.
    pub fn slowness(&self, target: Option<Duration>) -> f64 {
        let reachable =
            target.zip(self.floor).map(|(target, floor)| 1.0 - floor / target.as_secs_f64());
        let most = reachable.filter(|share| *share > 0.0).unwrap_or(1.0 - 1.0 / SEVERALFOLD);
        self.load_share().map_or(0.0, |share| share / most)
    }

    pub fn waiting(&self) -> f64 {
        self.waiting_in_proxy + self.waiting_in_engines
    }
}

impl AddAssign for RoleLoad {
    fn add_assign(&mut self, other: Self) {
        self.ranks += other.ranks;
        self.full_ranks += other.full_ranks;
        self.served += other.served;
        self.waiting_in_proxy += other.waiting_in_proxy;
        self.waiting_in_engines += other.waiting_in_engines;
        self.tokens += other.tokens;
        self.generation += other.generation;
        self.floor = other.floor.or(self.floor);
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct ModelSample {
    pub prefills: RoleSize,
    pub decodes: RoleSize,
    pub prefill: RoleLoad,
    pub decode: RoleLoad,
}

#[derive(Debug, Default)]
pub struct Sample {
    pub seconds: f64,
    /// By the base models that engines list, so no client names one.
    pub models: BTreeMap<String, ModelSample>,
    /// For prefills whose decodes go by another name, that name.
    pub aliases: BTreeMap<String, String>,
    /// Sequences that no working ranks can take, times `seconds`.
    pub waiting_for_pair: f64,
}

impl Sample {
    pub(super) fn model(&mut self, name: &str) -> &mut ModelSample {
        let name = self.aliases.get(name).map_or(name, String::as_str);
        self.models.entry(name.into()).or_default()
    }
}
