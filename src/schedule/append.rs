//! Decides whether a returning turn is appended: served by the decode that holds it, with no prefill.

use std::time::{Duration, Instant};

use super::affinity::Affinity;
use super::decode_choice::Decode;
use super::delay_budget::{DelayBudget, weighted_delay};
use super::fleet_view::{Chosen, FleetView};
use super::guesses::Guesses;
use super::latency::{Latency, PromptWork};
use super::prefill_choice::Match;
use super::route::serves_alone;
use super::siblings::AppendCost;
use super::{Demand, Reason};
use crate::cache::History;
use crate::moriio::Mode;

/// Four KiB. A hand-off of less costs next to nothing.
const FEWEST_HELD_BLOCKS: usize = 16;
/// A decode's costs are learnt only from turns that it is given. So at each turn that it is not
/// given, they move this far back to the prefill's, and one slow reply does not stop it for good.
const DRIFT: f64 = 1.0 / 64.0;
/// Estimates differ by this much by chance. A tie goes to the append, which spares a prefill.
const TIE_SECONDS: f64 = 0.03;
/// The weight of the latest turn in a share of turns.
const WEIGHT: f64 = 1.0 / 32.0;
/// A first token is waited for this many times as long as it should take, plus a fixed time.
const PATIENCE: f64 = 3.0;
const FIXED_PATIENCE: Duration = Duration::from_secs(1);

/// What a decode is expected to do for one turn.
#[derive(Debug, Clone, Copy)]
pub struct Append {
    pub work: PromptWork,
    /// The costs that were gone by.
    latency: Latency,
    /// Seconds behind earlier turns.
    wait: f64,
    /// Seconds that it can take apart from computing, going by what a pair takes.
    most_overhead: f64,
    /// What it takes of the budget for delaying other streams.
    delay: f64,
}

impl Append {
    pub fn held_tokens(&self) -> u64 {
        self.work.tokens - self.work.uncached
    }

    pub fn cost(&self) -> AppendCost {
        AppendCost::new(self.latency.compute_seconds(self.work), self.delay)
    }

    /// After this long with no first token, the decode is taken not to have held the turn.
    pub fn patience(&self) -> Duration {
        let expected = self.wait + self.latency.seconds(self.work).max(self.most_overhead);
        let scaled = Duration::try_from_secs_f64(PATIENCE * expected).unwrap_or_default();
        scaled + FIXED_PATIENCE
    }
}

/// What is known of one decode rank, for the choice between a hand-off and an append.
#[derive(Debug, Default)]
pub struct Appends {
    /// `None` until a stream has shown them.
    latency: Option<Latency>,
    handoff: Option<Latency>,
    /// When it should have computed the turns that it was given.
    busy_until: Option<Instant>,
    /// The share of its conversations' recent turns that it could not take.
    forced_share: f64,
    pub budget: DelayBudget,
    pub guesses: Guesses,
}

impl Appends {
    fn wait(&self, now: Instant) -> f64 {
        self.busy_until.map_or(0.0, |until| until.saturating_duration_since(now).as_secs_f64())
    }

    pub fn is_computing(&self, now: Instant) -> bool {
        self.wait(now) > 0.0
    }

    pub fn start(&mut self, append: &Append, now: Instant) {
        let busy = append.wait + append.latency.compute_seconds(append.work);
        self.busy_until = Duration::try_from_secs_f64(busy).ok().and_then(|x| now.checked_add(x));
        self.budget.spend(append.delay, now);
        self.forced_share -= WEIGHT * self.forced_share;
        self.guesses.expect_hit(append.held_tokens());
    }

    /// A sibling's turn takes the rank's time and budget, but tests no guess of this replica's.
    pub fn start_heard(&mut self, cost: AppendCost, now: Instant) {
        let busy = self.wait(now) + f64::from(cost.compute);
        self.busy_until = Duration::try_from_secs_f64(busy).ok().and_then(|x| now.checked_add(x));
        self.budget.spend(cost.delay.into(), now);
    }

    pub fn record_append(&mut self, append: &Append, took: Duration) {
        let latency = self.latency.get_or_insert(append.latency);
        latency.record(append.work, took);
        // Only a clear excess, or noise alone would drive the cost of computing up.
        latency.limit_overhead(append.work, 2.0 * append.most_overhead);
    }

    pub fn record_handoff(&mut self, tokens: u64, took: Duration) {
        self.handoff.get_or_insert_default().record(PromptWork::cached(tokens), took);
    }

    /// Notes a request that it was given in a pair, whose prefill has these costs.
    pub fn decline(&mut self, reason: Reason, prefill: &Latency) {
        if matches!(reason, Reason::NotOnDecode | Reason::DecodeBusy | Reason::DelayBound) {
            self.forced_share += WEIGHT * (1.0 - self.forced_share);
        }
        match (reason, &mut self.latency) {
            (Reason::WrongGuess, _) => self.guesses.skip_turn(),
            (Reason::PairIsSooner | Reason::DelayBound, Some(x)) => x.drift_to(prefill, DRIFT),
            _ => {}
        }
    }
}

impl<'a> FleetView<'a> {
    /// Whether the settings and the engine let a rank append at all.
    pub fn may_append_on(&self, decode: &Decode) -> bool {
        let instance = &decode.at.instance;
        self.options.appends() && instance.caches_prefixes() && serves_alone(instance)
    }

    /// The decode that should serve a request alone, or why it gets the shape that it asked for.
    pub fn choose_append(
        &self,
        demand: &Demand,
        history: &History,
        matches: &[Match<'a>],
        affinity: Affinity,
        rng: &mut fastrand::Rng,
    ) -> Result<Chosen, Reason> {
        let prompt = &demand.prompt;
        let require = |is_met: bool, otherwise: Reason| is_met.then_some(()).ok_or(otherwise);
        require(!demand.retry, Reason::Retry)?;
        require(self.route.is_for_pairs(), Reason::NeedsOneInstance)?;
        require(self.options.appends(), Reason::AppendOff)?;
        require(prompt.blocks.len() >= FEWEST_HELD_BLOCKS, Reason::ShortPrompt)?;
        require(history.is_returning_turn(), Reason::NewPrompt)?;
        let home = history.decode().and_then(|slot| self.decodes.in_slot(slot));
        let decode = home.ok_or(Reason::NotOnDecode)?;
        require(self.may_append_on(decode), Reason::AppendOff)?;
        let held = decode.held(history);
        let work = PromptWork { tokens: prompt.tokens, uncached: prompt.uncached(held) };
        require(2 * work.uncached <= work.tokens, Reason::NotOnDecode)?;
        require(held >= FEWEST_HELD_BLOCKS, Reason::ShortPrompt)?;
        require(!decode.load.appends.guesses.is_paused(), Reason::WrongGuess)?;
        self.home_decode(demand, history, affinity, rng).ok_or(Reason::DecodeBusy)?;

        let append = self.weigh(demand, decode, work, matches, affinity)?;
        let reason = Reason::ReturningTurn;
        Ok(Chosen { prefill: None, decode: Some(decode.key), reason, append: Some(append) })
    }

    /// Compares `work` on the decode with the best pair.
    fn weigh(
        &self,
        demand: &Demand,
        decode: &Decode,
        work: PromptWork,
        matches: &[Match<'a>],
        affinity: Affinity,
    ) -> Result<Append, Reason> {
        let prefill = self.best_offer(demand, matches, affinity).ok_or(Reason::NewPrompt)?;
        let appends = &decode.load.appends;
        let nothing_new = PromptWork::cached(work.tokens);
        // Both roles run one model, so the prefill's costs serve until the decode has shown its own.
        let handoff_costs = appends.handoff.unwrap_or(prefill.latency);
        let latency = appends.latency.unwrap_or(handoff_costs.with_compute_of(&prefill.latency));
        let handoff = handoff_costs.seconds(nothing_new);
        let mode = decode.at.instance.registration.mode;
        // A READ hand-off includes tokenizing. A WRITE decode does that while prefill does.
        let most_overhead = match mode {
            Mode::Read => handoff,
            Mode::Write => handoff + prefill.latency.seconds(nothing_new),
        };
        let overhead = latency.seconds(nothing_new).min(most_overhead);
        let compute = latency.compute_seconds(work);
        let wait = appends.wait(self.now);
        let alone = wait + overhead + compute;
        let paired = prefill.seconds.max(wait) + handoff;
        // Prefill will lack these tokens, and has to compute them if a later turn needs a pair.
        let stale = appends.forced_share * prefill.latency.compute_seconds(work);
        let saving = paired - alone - stale;
        if saving < -TIE_SECONDS {
            return Err(Reason::PairIsSooner);
        }

        // A READ decode's whole batch stands still while it reads.
        let stall = match mode {
            Mode::Read => handoff - overhead,
            Mode::Write => 0.0,
        };
        let delay = weighted_delay(compute - stall, decode.load.batch_size());
        // Hand-offs wait behind it, and expire. Only a stream can be given up if the guess is wrong.
        let limits = self.options.decode;
        let whole_prompt = latency.compute_seconds(PromptWork { uncached: work.tokens, ..work });
        let is_bounded = wait + compute <= limits.patience.as_secs_f64()
            && (demand.shows_first_token || whole_prompt <= limits.longest_stop.as_secs_f64())
            && appends.budget.allows(delay, saving, self.now);
        is_bounded
            .then_some(Append { work, latency, wait, most_overhead, delay })
            .ok_or(Reason::DelayBound)
    }
}
