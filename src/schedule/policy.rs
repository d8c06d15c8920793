//! The policies, under vllm-router's names.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::workers::{Load, Worker};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Policy {
    /// Prefill by cached prefix and queued tokens, decode by fewest tokens
    CacheAware,
    /// Each rank in turn
    RoundRobin,
    /// Any rank
    Random,
    /// The less loaded of two random ranks
    PowerOfTwo,
    /// The same rank for the same session
    ConsistentHash,
}

impl Policy {
    /// Chooses by load, turn or session. `placement` adds prefixes for `cache_aware` prefill.
    pub(super) fn choose<L: Load>(
        self,
        workers: &[Worker<L>],
        candidates: impl Iterator<Item = usize> + Clone,
        session: u64,
        rng: &mut fastrand::Rng,
    ) -> Option<usize> {
        let load = |index: &usize| (workers[*index].load.tokens(), workers[*index].last_used);
        let mut draw = |among: usize| (among > 0).then(|| rng.usize(..among));
        match self {
            Self::CacheAware => candidates.min_by_key(load),
            Self::RoundRobin => candidates.min_by_key(|index| workers[*index].last_used),
            Self::Random => candidates.clone().nth(draw(candidates.count())?),
            Self::PowerOfTwo => {
                let count = candidates.clone().count();
                let first = draw(count)?;
                let second = draw(count - 1).map_or(first, |step| (first + 1 + step) % count);
                [first, second]
                    .into_iter()
                    .filter_map(|n| candidates.clone().nth(n))
                    .min_by_key(load)
            }
            // Rendezvous hashing, by address so that replicas agree and restarts change nothing.
            Self::ConsistentHash => candidates.max_by_key(|index| {
                let pick = &workers[*index].pick;
                let instance = xxh3_64_with_seed(pick.instance.authority.as_bytes(), session);
                xxh3_64_with_seed(&pick.rank.to_le_bytes(), instance)
            }),
        }
    }
}
