//! Finds the ranks of a demand that names its own place.

use std::time::Instant;

use super::view::Choice;
use crate::fleet::RankId;
use crate::health::FleetHealth;
use crate::openai::Prompt;
use crate::params::Params;
use crate::schedule::demand::Pin;
use crate::schedule::load::Ledger;
use crate::schedule::reason::Reason;

/// `None` if one that it names has left the fleet.
pub fn select_pinned(
    ledger: &Ledger,
    health: &FleetHealth,
    pin: &Pin,
    prompt: &Prompt,
    params: &Params,
    now: Instant,
) -> Option<Choice> {
    let prefill = |id| Some(ledger.prefills().get(id)?.id);
    let decode = |id| Some(ledger.decodes().get(id)?.id);
    let score = |cost: u64, turn: (u64, RankId)| (health.is_ejected(turn.1, now), cost, turn);
    let ranks = match pin {
        Pin::Pair { prefill: first, decode: second } => {
            [Some(prefill(first.id())?), Some(decode(second.id())?)]
        }
        Pin::Rank(rank) => [prefill(rank.id()), decode(rank.id())],
        Pin::Instance(instance) => {
            let prefills = ledger.prefills().of_instance(instance.id).iter().map(|rank| {
                let uncached = prompt.uncached(rank.load.cache().matched(&prompt.blocks, 0));
                score(rank.remaining(params, now) + params.recompute_weight * uncached, rank.turn())
            });
            let decodes = ledger
                .decodes()
                .of_instance(instance.id)
                .iter()
                .map(|x| score(x.all.tokens, x.turn()));
            [prefills.min(), decodes.min()].map(|best| best.map(|(.., (_, id))| id))
        }
    };
    (ranks != [None; 2]).then(|| Choice::of(ranks, Reason::Pinned))
}
