//! Decides whether a returning turn is appended: served by the decode that holds it, with no prefill.

use std::fmt::Write;
use std::time::Duration;

use super::decode::may_append_on;
use super::filter::PrefillCandidate;
use super::view::{Ask, Choice, View};
use crate::moriio::Mode;
use crate::schedule::load::{Append, DecodeRank, PromptWork};
use crate::schedule::reason::Reason;

/// Or why the request gets the shape that it asked for. `home` is its decode, if that can take it.
pub fn weigh(
    view: &View,
    Ask { demand, history, .. }: &Ask,
    home: Option<&DecodeRank>,
    prefills: &[PrefillCandidate],
    explanation: Option<&mut String>,
) -> Result<Choice, Reason> {
    let (prompt, params, now) = (&demand.prompt, &view.options.params, view.now);
    let require = |is_met: bool, otherwise: Reason| is_met.then_some(()).ok_or(otherwise);
    require(!demand.retry, Reason::Retry)?;
    require(view.route.is_for_pairs(), Reason::NeedsOneInstance)?;
    require(view.options.appends(), Reason::AppendOff)?;
    require(prompt.blocks.len() >= params.fewest_held_blocks, Reason::ShortPrompt)?;
    require(history.is_returning_turn(), Reason::NewPrompt)?;
    let decode =
        history.decode().and_then(|id| view.ledger.decodes().get(id)).ok_or(Reason::NotOnDecode)?;
    require(may_append_on(view, decode), Reason::AppendOff)?;
    let held = decode.held(history, params);
    let work = PromptWork { tokens: prompt.tokens, uncached: prompt.uncached(held) };
    require(2 * work.uncached <= work.tokens, Reason::NotOnDecode)?;
    require(held >= params.fewest_held_blocks, Reason::ShortPrompt)?;
    require(!decode.load.misses().is_paused(), Reason::WrongGuess)?;
    require(home.is_some(), Reason::DecodeBusy)?;

    // The prefill that it would get, open or not.
    let offers =
        prefills.iter().map(|x| (x.rank.remaining(params, now), prompt.uncached(x.cached), x.rank));
    let best =
        offers.min_by_key(|(backlog, uncached, _)| backlog + view.recompute_weight() * uncached);
    let (backlog, uncached, prefill_rank) = best.ok_or(Reason::NewPrompt)?;
    let prefill = &prefill_rank.load;
    // A step of a DP prefill lasts as long as that of its busiest rank.
    let others = view.ledger.prefills().of_instance(prefill_rank.id.instance).iter();
    let busiest = others.map(|rank| rank.remaining(params, now)).max().unwrap_or(0);
    let lockstep = busiest.min(params.lockstep_tokens).saturating_sub(backlog);
    let prefilled = prefill.throughput().seconds_for(backlog, params)
        + prefill.latency().compute_seconds(PromptWork { tokens: lockstep, uncached: lockstep })
        + prefill.latency().seconds(PromptWork { uncached, ..work });

    let costs = view.ledger.append_costs(decode.id.instance).ok_or(Reason::NotOnDecode)?;
    let [handoff, latency] = costs.latencies(&prefill_rank.latency_on(&decode.at));
    let nothing_new = PromptWork::cached(work.tokens);
    let handoff = handoff.seconds(nothing_new);
    let reads = decode.at.instance.registration.mode == Mode::Read;
    let overhead = latency.seconds(nothing_new);
    let (wait, compute) = (costs.wait(decode.id.rank, now), latency.compute_seconds(work));
    let (alone, paired) = (wait + overhead + compute, prefilled.max(wait) + handoff);
    let saving = paired - alone;
    // A READ decode's whole batch stands still while it reads.
    let stall = if reads { (handoff - overhead).max(0.0) } else { 0.0 };
    // What it computes while another rank's turn stalls the instance anyway delays nobody further.
    let shared = (costs.stall(now) - wait).min(compute);
    let ranks = view.ledger.decodes().of_instance(decode.id.instance);
    let streams = ranks.iter().map(|rank| rank.all.batch).sum::<u64>().min(params.busy_streams);
    let delay =
        (compute - params.sharing * shared - stall) * streams as f64 / params.busy_streams as f64;
    if let Some(text) = explanation {
        let _ = write!(
            text,
            "; append on {}: alone {alone:.3} s, paired {paired:.3},  delay {delay:.3}",
            decode.at
        );
    }
    require(saving >= 0.0, Reason::PairIsSooner)?;

    // The saving is spread over the ranks, as each of them pays the delay.
    // Hand-offs wait behind it, and expire. Only a stream can be given up if the guess is wrong.
    let timeout = view.health.defer_timeout();
    let whole_prompt = latency.compute_seconds(PromptWork { uncached: work.tokens, ..work });
    let is_bounded = wait + compute <= timeout.patience().as_secs_f64()
        && (demand.shows_first_token || whole_prompt <= timeout.longest_stop().as_secs_f64())
        && costs.budget().allows(delay, saving / ranks.len() as f64, params, now);
    require(is_bounded, Reason::DelayBound)?;
    let patience = 1.0 + params.patience * alone.max(wait + handoff);
    Ok(Choice {
        append: Some(Append { compute, delay, rest: None, work, latency }),
        patience: Duration::try_from_secs_f64(patience).ok().filter(|_| demand.shows_first_token),
        ..Choice::of([None, Some(decode.id)], Reason::ReturningTurn)
    })
}
