//! Chooses the ranks for one request, or says what it should wait for. It changes nothing.
//!
//! `filter` keeps the ranks that may be used. `append` weighs serving a turn on its decode alone.
//! Otherwise `prefill` and `decode` score what is left, and the lowest score wins. If that would miss a
//! target, `overflow` may lend one side alone.

mod append;
mod decode;
mod filter;
mod overflow;
mod pinned;
mod policy;
mod prefill;
mod view;

pub use filter::Filter;
pub use overflow::may_lend_decode;
pub use pinned::select_pinned;
pub use prefill::is_open;
pub use view::{Ask, Choice, Prefix, View, Wait};

/// `explanation` is given the scores of the best candidates.
pub fn select(
    view: &View,
    ask: &Ask,
    mut explanation: Option<&mut String>,
) -> (Prefix, Result<Choice, Wait>) {
    let filter = view.filter(ask.demand.need(view.now));
    let (mut prefills, decodes) = (filter.prefills(), filter.decodes());
    let prefix = prefill::look_up(view, ask, &mut prefills);
    let tokens = ask.demand.prompt.uncached(prefix.hot) + ask.demand.output_tokens;
    let roomy: Vec<_> =
        decodes.iter().filter(|x| decode::has_room(view, ask, x, tokens)).copied().collect();
    let [to_append, home] =
        decode::home(view, ask, &prefix, tokens, &decodes, &roomy).unwrap_or_default();

    let mut choose = || {
        let reason =
            match append::weigh(view, ask, to_append, &prefills, explanation.as_deref_mut()) {
                Ok(choice) => return Ok(choice),
                Err(reason) => reason,
            };
        let least = filter.least_of(&prefills, &decodes).ok_or(Wait::Pair)?;
        // Prefill goes first, so that each keeps its share of the work and its prefixes.
        let mut prefill = None;
        if !view.route.prefills.is_empty() {
            let soundest = filter.with_partners(&prefills, &roomy).filter(|x| x.1 == least);
            let mut soundest: Vec<_> = soundest.map(|(prefill, _)| prefill).collect();
            (!soundest.is_empty()).then_some(()).ok_or(Wait::Decode)?;
            // While some links lack a check, the rank that has the prefix may pair only with full
            // decodes. It is then waited for, as a closed one is.
            let is_young = view.now < ask.since + view.options.params.longest_wait;
            let holder = prefills.iter().find(|x| is_young && x.cached > prefix.second);
            let blocked = holder.copied().filter(|holder| {
                soundest.iter().all(|x| x.position != holder.position)
                    && filter.least_of(&[*holder], &decodes) == Some(least)
            });
            soundest.extend(blocked);
            let best = prefill::pick(view, ask, &prefix, &soundest, explanation.as_deref_mut())?;
            if blocked.is_some_and(|x| x.position == best.position) {
                return Err(Wait::Prefill(Some(best.rank.id)));
            }
            prefill = Some(best);
        }
        let mut decode = None;
        if !view.route.decodes.is_empty() {
            let partners =
                roomy.iter().filter(|x| filter.penalty(prefill.as_ref(), x) == Some(least));
            let partners: Vec<_> = partners.copied().collect();
            decode = Some(
                decode::pick(view, ask, home, &partners, explanation.as_deref_mut())
                    .ok_or(Wait::Decode)?,
            );
        }
        Ok(Choice::of([prefill.map(|x| x.rank.id), decode.map(|x| x.id)], reason))
    };
    let choice = choose();
    let loan = overflow::weigh(view, ask, &prefix, (&prefills, &roomy), &choice, explanation);
    (prefix, loan.map_or(choice, Ok))
}
