//! Gives a conversation the same ranks on replicas that cannot hear each other.
//!
//! Each replica takes the first turn that it sees for a new prompt. What those turns have in
//! common, and no other conversation has, is their first block after the shared opening. So a hash
//! of that block picks the ranks, and from then on each replica keeps the conversation where it is.

use crate::cache::{FEWEST_BLOCKS, History, first_unmatched};
use crate::openai::Prompt;
use crate::schedule::Demand;
use crate::schedule::affinity::Affinity;
use crate::schedule::candidates::Candidates;
use crate::schedule::decode_choice::Decode;
use crate::schedule::fleet_view::FleetView;
use crate::schedule::policy::by_session;
use crate::schedule::ranks::RankKey;

/// A conversation is on one prefill, or on two if it has moved. So what this many have of a prompt
/// is its opening, and the key stays the same from turn to turn.
const HOLDERS_OF_AN_OPENING: usize = 3;
/// The weight of the latest prompt in a share of prompts.
const WEIGHT: f64 = 1.0 / 64.0;

/// How often prompts come back. A hash balances load badly, which pays only if they do.
#[derive(Debug)]
pub struct Returns {
    /// Of recent prompts, the share that continued an earlier one.
    share: f64,
}

impl Default for Returns {
    fn default() -> Self {
        Self { share: 0.5 }
    }
}

impl Returns {
    pub fn record(&mut self, prompt: &Prompt, history: &History) {
        if prompt.blocks.len() >= FEWEST_BLOCKS {
            self.share += WEIGHT * (f64::from(history.last_turn().is_some()) - self.share);
        }
    }

    /// How many turns follow a new prompt, on average.
    pub fn later_turns(&self) -> f64 {
        self.share / (1.0 - self.share).max(f64::MIN_POSITIVE)
    }
}

impl<'a> FleetView<'a> {
    /// `None` unless this replica is cut off, and the prompt is long enough to be worth a home.
    fn conversation_key(&self, demand: &Demand, affinity: Affinity) -> Option<u64> {
        let blocks = &demand.prompt.blocks;
        if self.agreement == 0.0 || blocks.len() < FEWEST_BLOCKS {
            return None;
        }
        let has_only_opening =
            affinity.holders[..self.prefills.len().clamp(1, HOLDERS_OF_AN_OPENING)].last()?;
        let opening = has_only_opening.blocks.max(affinity.hot);
        demand.conversation.or_else(|| first_unmatched(blocks, opening))
    }

    /// The prefill that a sibling would choose too. One that alone has the prefix needs no rival.
    pub(in crate::schedule) fn agreed_prefill(
        &self,
        demand: &Demand,
        affinity: Affinity,
    ) -> Option<RankKey> {
        let key = self.conversation_key(demand, affinity)?;
        let [best, next, ..] = affinity.holders;
        if best.blocks > next.blocks.max(affinity.hot).max(FEWEST_BLOCKS) {
            return None;
        }
        let prefills = Candidates::new(self.prefills, &self.route.prefills);
        by_session(prefills.all(), key).map(|rank| rank.key)
    }

    pub(in crate::schedule) fn agreed_decode(
        &self,
        demand: &Demand,
        affinity: Affinity,
    ) -> Option<&'a Decode> {
        let key = self.conversation_key(demand, affinity)?;
        self.options.follows_conversations().then_some(())?;
        let pools = self.route.groups.iter().map(|group| group.decodes.as_slice());
        by_session(pools.flat_map(|pool| Candidates::new(self.decodes, pool).all()), key)
    }
}
