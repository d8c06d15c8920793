//! Says how much to avoid each pair of ranks, for its own troubles and for those of its two ranks.

use std::time::Instant;

use super::candidates::Candidates;
use super::decode_choice::Decode;
use super::decode_load::DecodeLoad;
use super::pairs::{Need, PairBook};
use super::prefill_load::PrefillLoad;
use super::ranks::{Rank, Ranks};
use super::route::Group;
use crate::fleet::InstanceId;

/// How much each way of serving one demand is to be avoided.
#[derive(Clone, Copy)]
pub struct Penalties<'a> {
    pub prefills: &'a Ranks<PrefillLoad>,
    pub decodes: &'a Ranks<DecodeLoad>,
    pub pairs: &'a PairBook,
    pub avoid: &'a [InstanceId],
    pub need: Need,
    pub now: Instant,
}

impl Penalties<'_> {
    /// Whether the two ranks of a pair from this group cannot be chosen each by itself.
    pub fn go_by_pair(&self, group: &Group) -> bool {
        self.pairs.tells_apart(self.need) && !group.prefills.is_empty() && group.decodes.is_some()
    }

    /// `None` if the pair is out.
    pub fn of_pair(&self, prefill: &Rank<PrefillLoad>, decode: &Decode) -> Option<usize> {
        let pair = self.pairs.penalty(&prefill.at, &decode.at, self.need)?;
        Some(pair + prefill.penalty(self.avoid, self.now) + decode.penalty(self.avoid, self.now))
    }

    /// That of the group's soundest ranks. `None` if all its pairs are out.
    pub fn least(&self, group: &Group) -> Option<usize> {
        let prefills = Candidates::new(self.prefills, &group.prefills);
        let decodes = Candidates::new(self.decodes, group.decodes.as_slice());
        let floor = prefills.least_penalty(self.avoid, self.now)
            + decodes.least_penalty(self.avoid, self.now);
        if !self.go_by_pair(group) {
            return Some(floor);
        }
        let mut least: Option<usize> = None;
        for prefill in prefills.all() {
            for penalty in decodes.all().filter_map(|decode| self.of_pair(prefill, decode)) {
                if penalty == floor {
                    return Some(floor);
                }
                least = Some(least.map_or(penalty, |least| least.min(penalty)));
            }
        }
        least
    }
}
