//! What another fleet would serve, if clients kept as many requests in flight as they did.
//!
//! All is relative to the fleet that was measured, so no speed of an engine is assumed.

use std::time::Duration;

use super::tally::Tally;
use super::{RoleLoad, RoleSize};

/// Less than this can be the noise of a load that has never varied.
const LEAST_TELLING_LOAD_SHARE: f64 = 0.05;
/// A step always reads the weights, whatever its batch.
const LARGEST_LOAD_SHARE: f64 = 0.99;
const LARGEST_RATE: f64 = 1024.0;
const HALVINGS: usize = 32;

/// Numbers of instances.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    pub prefills: u64,
    pub decodes: u64,
}

impl std::fmt::Display for Layout {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{}P{}D", self.prefills, self.decodes)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Forecast {
    pub measured: Layout,
    prefill_ranks: f64,
    pub prefill_full: f64,
    /// Of its KV or its batch, and of the load at which its tokens get too slow.
    decode_full: f64,
    decode_slowness: f64,
    /// The mean number of sequences on decodes, and in all.
    decoding: f64,
    in_flight: f64,
    /// The shares of those that wait for each side.
    pub awaiting_prefill: f64,
    pub awaiting_decode: f64,
    /// Clients that wait for each answer queue less than random arrivals do. From 0 to 1.
    burstiness: f64,
    /// The share of a decode's step that grows with its batch.
    load_share: f64,
}

/// Until a lighter load has been seen, a full KV cache is taken to be as slow to read as the weights.
fn load_share(decode: &RoleLoad) -> f64 {
    let measured = decode.load_share().filter(|share| *share >= LEAST_TELLING_LOAD_SHARE);
    measured.unwrap_or(decode.fullness() / (1.0 + decode.fullness())).min(LARGEST_LOAD_SHARE)
}

/// Pollaczek and Khinchine's length of one queue with random arrivals and even work.
fn queue_length(full: f64) -> f64 {
    full * full / (2.0 * (1.0 - full))
}

impl Forecast {
    /// `None` unless both roles have instances.
    pub fn of(
        tally: &Tally,
        prefills: RoleSize,
        decodes: RoleSize,
        tpot: Option<Duration>,
    ) -> Option<Self> {
        let Tally { prefill, decode, .. } = tally;
        let (prefill_full, decode_full) = (prefill.fullness(), decode.fullness());
        let queued = tally.mean(prefill.served + prefill.waiting() - prefill.full_ranks).max(0.0);
        let random = queue_length(prefill_full.min(1.0));
        let share = |waiting| tally.mean(waiting) / tally.in_flight().max(1.0);
        (prefills.instances > 0 && decodes.instances > 0).then(|| Self {
            measured: Layout { prefills: prefills.instances, decodes: decodes.instances },
            prefill_ranks: tally.mean(prefill.ranks),
            prefill_full,
            decode_full,
            decoding: tally.mean(decode.served),
            in_flight: tally.in_flight(),
            awaiting_prefill: share(prefill.waiting()),
            awaiting_decode: share(decode.waiting()),
            burstiness: if queued < random { queued / random } else { 1.0 },
            load_share: load_share(decode),
            decode_slowness: decode.slowness(tpot),
        })
    }

    /// How full the prefills of a layout would be at `rate` times the measured requests a second.
    pub fn prefill_full_at(&self, layout: Layout, rate: f64) -> f64 {
        self.prefill_full * rate * self.measured.prefills as f64 / layout.prefills as f64
    }

    /// The same, for its decodes.
    pub fn decode_full_at(&self, layout: Layout, rate: f64) -> f64 {
        self.room_used_at(layout, rate).max(self.decode_slowness * self.arrivals_at(layout, rate))
    }

    pub fn prefill_ranks(&self, layout: Layout) -> f64 {
        self.prefill_ranks * layout.prefills as f64 / self.measured.prefills as f64
    }

    fn room_used_at(&self, layout: Layout, rate: f64) -> f64 {
        self.batch_at(layout, rate).map_or(f64::INFINITY, |batch| self.decode_full * batch)
    }

    /// At one decode, as a multiple of those measured.
    fn arrivals_at(&self, layout: Layout, rate: f64) -> f64 {
        rate * self.measured.decodes as f64 / layout.decodes as f64
    }

    /// A token's time, as a multiple of the measured one. A larger batch has slower steps, which
    /// keep its sequences longer and so make it larger still. `None` if that never settles.
    pub fn slowdown_at(&self, layout: Layout, rate: f64) -> Option<f64> {
        let room = 1.0 - self.arrivals_at(layout, rate) * self.load_share;
        (room > 0.0).then(|| (1.0 - self.load_share) / room)
    }

    /// A decode's batch, as a multiple of the measured one.
    fn batch_at(&self, layout: Layout, rate: f64) -> Option<f64> {
        Some(self.arrivals_at(layout, rate) * self.slowdown_at(layout, rate)?)
    }

    /// The sequences in flight that a rate takes. `None` if a side cannot keep up with it.
    fn in_flight_at(&self, layout: Layout, rate: f64) -> Option<f64> {
        let full = self.prefill_full_at(layout, rate);
        if full >= 1.0 || self.room_used_at(layout, rate) > 1.0 {
            return None;
        }
        let computing = self.prefill_full * rate * self.prefill_ranks;
        let queued = self.burstiness * queue_length(full);
        let decodes = layout.decodes as f64 / self.measured.decodes as f64;
        Some(computing + queued + self.decoding * decodes * self.batch_at(layout, rate)?)
    }

    /// The highest that a layout keeps up with, however many are in flight.
    pub fn most_rate(&self, layout: Layout) -> f64 {
        self.rate_with(layout, f64::INFINITY)
    }

    fn rate_with(&self, layout: Layout, in_flight: f64) -> f64 {
        let (mut low, mut high) = (0.0, LARGEST_RATE);
        for _ in 0..HALVINGS {
            let rate = f64::midpoint(low, high);
            match self.in_flight_at(layout, rate) {
                Some(needed) if needed <= in_flight => low = rate,
                _ => high = rate,
            }
        }
        high
    }

    /// Against the forecast for the measured layout, so that the model's own errors mostly cancel.
    pub fn gain(&self, layout: Layout) -> f64 {
        self.rate_with(layout, self.in_flight) / self.rate_with(self.measured, self.in_flight)
    }
}
