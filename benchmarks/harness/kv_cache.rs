//! One rank's KV cache, in tokens. Running sequences pin theirs. The rest goes oldest first, and
//! tails before heads.
//!
//! A prompt is two spans, its opening and its session's own, so no step goes block by block.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use super::workload::{BLOCK, Turn};

struct Span {
    /// Those of the whole prompt that last used it.
    blocks: Rc<[u64]>,
    tokens: u64,
    pins: u32,
    last_used: u64,
}

#[derive(Default)]
pub struct KvCache {
    size: u64,
    spans: BTreeMap<u64, Span>,
    /// The keys of the spans that nothing pins, by when they were last used.
    idle: BTreeMap<u64, u64>,
    idle_tokens: u64,
    used: u64,
    clock: u64,
}

fn spans_of(turn: &Turn) -> impl DoubleEndedIterator<Item = (u64, Range<usize>)> {
    let opening = (turn.blocks.first().copied().unwrap_or(0), 0..turn.opening);
    let own = (turn.session, turn.opening..turn.blocks.len());
    [opening, own].into_iter().filter(|(_, blocks)| !blocks.is_empty())
}

fn tokens_in(blocks: &Range<usize>) -> u64 {
    blocks.len() as u64 * BLOCK
}

impl Span {
    fn matched(&self, turn: &Turn, blocks: &Range<usize>) -> u64 {
        let theirs = self.blocks.iter().skip(blocks.start);
        let same = turn.blocks[blocks.clone()].iter().zip(theirs).take_while(|(a, b)| a == b);
        self.tokens.min(same.count() as u64 * BLOCK)
    }
}

impl KvCache {
    pub fn new(size: u64) -> Self {
        Self { size, ..Self::default() }
    }

    pub fn usage(&self) -> f64 {
        self.used as f64 / self.size as f64
    }

    pub fn has_room(&self, tokens: u64) -> bool {
        self.used + tokens <= self.size
    }

    pub fn matched(&self, turn: &Turn) -> u64 {
        let mut matched = 0;
        for (key, blocks) in spans_of(turn) {
            if matched == blocks.start as u64 * BLOCK {
                matched += self.spans.get(&key).map_or(0, |span| span.matched(turn, &blocks));
            }
        }
        matched
    }

    /// The tokens of its whole blocks that no running sequence has.
    pub fn unpinned(&self, turn: &Turn) -> u64 {
        let pinned = |key| self.spans.get(&key).filter(|x| x.pins > 0).map_or(0, |x| x.tokens);
        spans_of(turn).map(|(key, blocks)| tokens_in(&blocks).saturating_sub(pinned(key))).sum()
    }

    pub fn pin(&mut self, turn: &Turn) {
        for (key, blocks) in spans_of(turn) {
            let mut pins = 1;
            match self.spans.remove(&key) {
                Some(span) if span.pins > 0 => {
                    pins += span.pins;
                    self.used -= span.tokens;
                }
                // What this prompt does not share stays behind, under a key of no session's.
                Some(span) => {
                    let matched = span.matched(turn, &blocks);
                    self.idle_tokens -= matched;
                    self.idle.insert(span.last_used, !span.last_used);
                    self.spans
                        .insert(!span.last_used, Span { tokens: span.tokens - matched, ..span });
                }
                None => {}
            }
            let tokens = tokens_in(&blocks);
            self.spans
                .insert(key, Span { blocks: turn.blocks.clone(), tokens, pins, last_used: 0 });
            self.used += tokens;
        }
        self.allocate(0);
    }

    /// Only the first `computed` tokens stay cached.
    pub fn unpin(&mut self, turn: &Turn, computed: u64) {
        for (key, blocks) in spans_of(turn).rev() {
            let span = self.spans.get_mut(&key).expect("it is pinned");
            span.pins -= 1;
            if span.pins == 0 {
                self.used -= span.tokens;
                span.tokens = span.tokens.min(computed.saturating_sub(blocks.start as u64 * BLOCK));
                self.clock += 1;
                span.last_used = self.clock;
                self.idle.insert(self.clock, key);
                self.idle_tokens += span.tokens;
            }
        }
    }

    /// For tokens that no later prompt will find, such as output.
    pub fn allocate(&mut self, tokens: u64) {
        self.used += tokens;
        while let Some(oldest) = self.idle.first_entry() {
            let excess = (self.used + self.idle_tokens).saturating_sub(self.size);
            let span = self.spans.get_mut(oldest.get()).expect("it is idle");
            let evicted = excess.min(span.tokens);
            span.tokens -= evicted;
            self.idle_tokens -= evicted;
            if span.tokens > 0 {
                break;
            }
            self.spans.remove(&oldest.remove());
        }
    }

    pub fn free(&mut self, tokens: u64) {
        self.used -= tokens;
    }
}

#[cfg(test)]
mod tests {
    use super::super::workload::Workload;
    use super::*;

    #[test]
    fn the_oldest_session_loses_its_tail_and_the_opening_is_held_once() {
        let [first, second] = [1, 2].map(|x| Workload::Agents.session(x).pop().unwrap());
        let whole = |turn: &Turn| turn.tokens / BLOCK * BLOCK;
        let mut cache = KvCache::new(whole(&first) + whole(&second) - first.reusable - 1000);
        cache.pin(&first);
        assert_eq!(cache.unpinned(&second), whole(&second) - first.reusable);
        cache.unpin(&first, u64::MAX);
        cache.pin(&second);
        assert_eq!(cache.matched(&first), whole(&first) - 1000);
        cache.unpin(&second, 20 * BLOCK);
        assert_eq!((cache.matched(&second), cache.usage()), (20 * BLOCK, 0.0));
    }
}
