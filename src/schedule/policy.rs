//! The policies, under vllm-router's names.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::candidates::Candidates;
use super::ranks::{Load, Rank};

/// In a large pool, how many ranks a policy tries before it settles for the lightest usable one.
const MOST_TRIES: usize = 32;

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
    /// Chooses by load, turn or session. `prefill_choice` adds prefixes for `cache_aware` prefill.
    /// `room_for` is the tokens that `is_usable` needs room for, if it needs any.
    pub(super) fn choose<'a, L: Load>(
        self,
        candidates: &Candidates<'a, L>,
        is_usable: impl Fn(&Rank<L>) -> bool,
        room_for: Option<u64>,
        session: u64,
        rng: &mut fastrand::Rng,
    ) -> Option<&'a Rank<L>> {
        let usable = candidates.all().filter(|rank| is_usable(rank));
        if !candidates.is_large() {
            return self.choose_among(usable, session, rng);
        }
        let mut draws =
            (0..MOST_TRIES).filter_map(|_| candidates.draw(rng)).filter(|x| is_usable(x));
        let choice = match self {
            Self::CacheAware => None,
            Self::RoundRobin => {
                let next = candidates.shortlist(|x| x.in_turn().take(MOST_TRIES), 1, &is_usable);
                next.into_iter().min_by_key(|rank| rank.turn())
            }
            Self::Random => draws.next(),
            Self::PowerOfTwo => draws.take(2).min_by_key(|rank| rank.load_score()),
            // Any shortcut would give sessions other ranks than a scan does, and so move them all
            // when a pool grows past the limit.
            Self::ConsistentHash => return by_session(usable, session),
        };
        choice.or_else(|| {
            let lightest = candidates.shortlist(|orders| orders.lightest(room_for), 1, &is_usable);
            lightest.into_iter().min_by_key(|rank| rank.load_score())
        })
    }

    fn choose_among<'a, L: Load>(
        self,
        mut ranks: impl Iterator<Item = &'a Rank<L>> + Clone,
        session: u64,
        rng: &mut fastrand::Rng,
    ) -> Option<&'a Rank<L>> {
        let mut draw = |among: usize| (among > 0).then(|| rng.usize(..among));
        match self {
            Self::CacheAware => ranks.min_by_key(|rank| rank.load_score()),
            Self::RoundRobin => ranks.min_by_key(|rank| rank.turn()),
            Self::Random => ranks.nth(draw(ranks.clone().count())?),
            Self::PowerOfTwo => {
                let count = ranks.clone().count();
                let first = draw(count)?;
                let second = draw(count - 1).map_or(first, |step| (first + 1 + step) % count);
                let drawn = [first, second].into_iter().filter_map(|n| ranks.clone().nth(n));
                drawn.min_by_key(|rank| rank.load_score())
            }
            Self::ConsistentHash => by_session(ranks, session),
        }
    }
}

/// Rendezvous hashing. It goes by address, so that replicas agree and restarts change nothing.
pub(super) fn by_session<'a, L>(
    ranks: impl Iterator<Item = &'a Rank<L>>,
    session: u64,
) -> Option<&'a Rank<L>> {
    ranks.max_by_key(|rank| {
        let instance = xxh3_64_with_seed(rank.at.instance.authority.as_bytes(), session);
        xxh3_64_with_seed(&rank.at.rank.to_le_bytes(), instance)
    })
}
