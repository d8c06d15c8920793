//! The choice by load, turn or session, which is the same for both roles.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::filter::Candidate;
use super::view::Ask;
use crate::fleet::RankId;
use crate::schedule::options::Policy;

/// The lowest is the least loaded.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LoadScore {
    tokens: u64,
    turn: (u64, RankId),
}

pub fn load_score<L>(candidate: &Candidate<L>) -> LoadScore {
    LoadScore { tokens: candidate.rank.all.tokens, turn: candidate.rank.turn() }
}

/// `prefill` adds prefixes to `CacheAware`, and `decode` conversations.
pub fn pick<'a, L>(
    policy: Policy,
    ask: &Ask,
    ranks: &[Candidate<'a, L>],
) -> Option<Candidate<'a, L>> {
    // The two roles must not draw alike.
    let mut rng = fastrand::Rng::with_seed(ask.seed ^ ranks.first()?.rank.id.instance.0);
    let all = ranks.iter().copied();
    match policy {
        Policy::CacheAware => all.min_by_key(load_score),
        Policy::RoundRobin => all.min_by_key(|x| x.rank.turn()),
        Policy::Random => rng.choice(all),
        Policy::PowerOfTwo => rng.choose_multiple(all, 2).into_iter().min_by_key(load_score),
        Policy::ConsistentHash => by_session(ranks, ask.demand.session),
    }
}

/// Rendezvous hashing. It goes by address, so that replicas agree and restarts change nothing.
pub fn by_session<'a, L>(ranks: &[Candidate<'a, L>], session: u64) -> Option<Candidate<'a, L>> {
    ranks.iter().copied().max_by_key(|x| {
        let instance = xxh3_64_with_seed(x.rank.at.instance.authority.as_bytes(), session);
        xxh3_64_with_seed(&x.rank.id.rank.to_le_bytes(), instance)
    })
}
