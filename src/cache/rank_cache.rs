//! What one rank has cached, or will have once it has computed the prompts that it was sent.
//!
//! An engine caches nothing of a prompt that it rejects, and an entry that the index has evicted
//! cannot be brought back. So a prompt enters the index only when it is over. Until then it is on
//! a short list, where requests with the same new prefix find it.

use std::collections::VecDeque;
use std::ops::Range;

use super::homes::{CacheId, Home};
use super::prefix_index::{PrefixIndex, capacity};
use crate::openai::Prompt;
use crate::params::Params;

/// Bytes map to tokens too loosely to learn from a smaller share of a prompt.
const LEAST_TELLING_SHARE: f64 = 0.25;

#[derive(Debug)]
struct InFlight {
    number: u64,
    prompt: Prompt,
    new_tokens: u64,
}

#[derive(Debug, Default)]
pub struct RankCache {
    /// `None` until its first prompt.
    id: Option<CacheId>,
    index: PrefixIndex,
    /// Oldest first.
    in_flight: VecDeque<InFlight>,
    /// How much the engine has turned out to hold of what the index has forgotten.
    retention: Option<f64>,
}

/// How many leading blocks two prompts share, given that they share `known`.
fn shared_blocks(ours: &[u64], theirs: &[u64], known: usize) -> usize {
    let mut shared = known;
    let mut at_most = ours.len().min(theirs.len());
    // A block's hash covers all before it, so a binary search will do. Most prompts differ at the
    // first unknown block, so that one is tried first.
    let mut probe = known;
    while shared < at_most {
        if ours[probe] == theirs[probe] {
            shared = probe + 1;
        } else {
            at_most = probe;
        }
        probe = shared.midpoint(at_most);
    }
    shared
}

impl RankCache {
    /// How many leading blocks are in the index or in flight, if the first `known` are.
    pub fn matched(&self, blocks: &[u64], known: usize) -> usize {
        let longer = |known, sent: &InFlight| shared_blocks(blocks, &sent.prompt.blocks, known);
        let matched = self.in_flight.iter().fold(self.index.matched(blocks, known), longer);
        // Rounded as the index does it, so that one prefix has one length on every rank.
        super::prefix_index::round_down(matched).max(known)
    }

    /// How many blocks this cache was once sent, if it is the prompt's home.
    pub fn once_sent(&self, home: Option<Home>) -> usize {
        home.filter(|home| self.id == Some(home.cache)).map_or(0, |home| home.blocks)
    }

    /// The blocks to count as cached, when `matched` are known of and `sent` were once sent.
    pub fn expected_blocks(&self, matched: usize, sent: usize, params: &Params) -> usize {
        if sent <= matched {
            return matched;
        }
        // Some conversations always go back, so that a rank whose cache has grown can show it.
        let first = params.first_retention;
        let retention = self.retention.unwrap_or(first).max(first / 16.0);
        matched + ((sent - matched) as f64 * retention).ceil() as usize
    }

    /// Learns from a reply. Both arguments are shares of its prompt, from 0 to 1: the part that
    /// the rank once had and the index had forgotten, which starts where the index's match ended,
    /// and the part that the engine found cached.
    pub fn record_hit(&mut self, forgotten: Range<f64>, cached: f64, params: &Params) {
        let width = forgotten.end - forgotten.start;
        let surprise = cached - forgotten.start;
        if surprise.abs() >= LEAST_TELLING_SHARE {
            self.index.correct(params.index_correction.copysign(surprise));
        }
        if width >= LEAST_TELLING_SHARE {
            let held = (surprise / width).clamp(0.0, 1.0);
            let retention = self.retention.get_or_insert(params.first_retention);
            *retention += params.retention_weight * (held - *retention);
        }
    }

    /// Notes a prompt on its way to the rank, which lacks `new_tokens` of it. No two prompts in the
    /// fleet have the same `number`.
    pub fn send(
        &mut self,
        number: u64,
        prompt: &Prompt,
        new_tokens: u64,
        capacity_tokens: Option<u64>,
        params: &Params,
    ) -> CacheId {
        self.in_flight.push_back(InFlight { number, prompt: prompt.clone(), new_tokens });
        // A request sent now runs after all of these. So a prompt is of no use to it once the
        // later ones fill the cache.
        let mut later_tokens = 0;
        let survives = |sent: &&InFlight| {
            let has_room = later_tokens < capacity(capacity_tokens);
            later_tokens += sent.new_tokens;
            has_room
        };
        let kept =
            self.in_flight.iter().rev().take(params.prompts_in_flight).take_while(survives).count();
        self.in_flight.drain(..self.in_flight.len() - kept);
        *self.id.get_or_insert(CacheId(number as u32))
    }

    /// Takes a prompt off the list of those in flight.
    pub fn withdraw(&mut self, number: u64) {
        if let Some(position) = self.in_flight.iter().position(|sent| sent.number == number) {
            self.in_flight.remove(position);
        }
    }

    /// Indexes a prompt that was sent to `id`. False if that cache has been lost since.
    pub fn keep(&mut self, id: CacheId, prompt: &Prompt, capacity_tokens: Option<u64>) -> bool {
        let is_current = self.id == Some(id);
        if is_current {
            self.index.insert(prompt, capacity_tokens);
        }
        is_current
    }

    /// Forgets every prefix. The engine is the same, so what was learnt of it stays.
    pub fn clear(&mut self) {
        *self = Self { retention: self.retention, ..Self::default() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replies_teach_how_much_a_rank_keeps_of_what_its_index_forgot() {
        for (cached, expected) in [(1.0, 90..101), (0.0, 1..10)] {
            let mut cache = RankCache::default();
            (0..8).for_each(|_| cache.record_hit(0.0..1.0, cached, &Params::default()));
            assert!(expected.contains(&cache.expected_blocks(0, 100, &Params::default())));
        }
    }

    #[test]
    fn the_shared_prefix_is_exact_from_any_known_start() {
        let ours: Vec<u64> = (0..9).collect();
        for shared in 0..=9 {
            let theirs: Vec<u64> = (0..shared).chain(100..103).collect();
            for known in 0..=shared as usize {
                assert_eq!(shared_blocks(&ours, &theirs, known), shared as usize);
            }
        }
    }
}
