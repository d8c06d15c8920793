//! Names the side that is the limit, and the one change that is most worth making.

use serde::{Deserialize, Serialize};

use super::RoleSize;
use super::forecast::{Forecast, Layout};
use super::latencies::Attainment;
use crate::moriio::Role;

/// A benchmark's start and end keep even a saturated side well below 1.
const FULL: f64 = 0.8;
/// A smaller gain is within the forecast's error.
const WORTH_A_CHANGE: f64 = 1.15;
/// With this share of the requests waiting for it, a side is the limit however empty it looks.
const MANY_WAITING: f64 = 0.25;
/// A fleet in which this share of the requests miss a target has no room to offer.
const MANY_LATE: f64 = 0.1;
/// A smaller fleet is suggested only if it would be no fuller than this.
const COMFORTABLE: f64 = 0.6;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    Prefill,
    Decode,
    Both,
    Neither,
    NoPair,
    NoRequests,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Advice {
    pub limit: Limit,
    /// The instances that it suggests, and the requests a second that they should serve, as a
    /// multiple of those measured.
    pub prefills: Option<u64>,
    pub decodes: Option<u64>,
    pub gain: Option<f64>,
    pub text: String,
}

/// Every way to split the same GPUs, with the nearest to the measured one first.
fn splits(prefills: RoleSize, decodes: RoleSize) -> Vec<Layout> {
    let each = |size: RoleSize| size.gpus.div_ceil(size.instances).max(1);
    let gpus = prefills.gpus + decodes.gpus;
    let split = |count: u64| {
        let left = gpus.checked_sub(count * each(prefills))? / each(decodes);
        (left > 0).then_some(Layout { prefills: count, decodes: left })
    };
    // One giant instance is worth very many small ones, which nobody wants to be told.
    let most = 4 * (prefills.instances + decodes.instances);
    let mut layouts: Vec<_> = (1..=most).map_while(split).collect();
    layouts.sort_by_key(|layout| layout.prefills.abs_diff(prefills.instances));
    layouts
}

impl Advice {
    fn plain(limit: Limit, text: String) -> Self {
        Self { limit, prefills: None, decodes: None, gain: None, text }
    }

    fn with(self, layout: Layout, gain: f64) -> Self {
        let (prefills, decodes) = (Some(layout.prefills), Some(layout.decodes));
        Self { prefills, decodes, gain: Some((gain * 100.0).round() / 100.0), ..self }
    }

    pub fn no_requests() -> Self {
        let text = "no request was served in this window: send some, or widen the window";
        Self::plain(Limit::NoRequests, text.into())
    }

    pub fn no_pair() -> Self {
        let text = "requests have no working pair: `moriio-proxy status` says why";
        Self::plain(Limit::NoPair, text.into())
    }

    pub fn of(
        forecast: &Forecast,
        prefills: RoleSize,
        decodes: RoleSize,
        attainment: Option<&Attainment>,
    ) -> Self {
        let now = forecast.measured;
        let (limit, verdict) =
            match (forecast.prefill_full >= FULL, forecast.decode_full_at(now, 1.0) >= FULL) {
                (false, false) if forecast.awaiting_prefill >= MANY_WAITING => {
                    return Self::for_uneven_load(Limit::Prefill, Role::Prefill);
                }
                (false, false) if forecast.awaiting_decode >= MANY_WAITING => {
                    return Self::for_uneven_load(Limit::Decode, Role::Decode);
                }
                (false, false) => {
                    return attainment
                        .and_then(Self::for_misses)
                        .unwrap_or_else(|| Self::for_spare_room(forecast));
                }
                (true, false) => (Limit::Prefill, "prefill is the limit"),
                (false, true) => (Limit::Decode, "decode is the limit"),
                (true, true) => (Limit::Both, "both sides are full"),
            };
        let scored = |layout| (layout, forecast.gain(layout));
        let better =
            |best: (Layout, f64), next: (Layout, f64)| if next.1 > best.1 { next } else { best };
        let split = splits(prefills, decodes).into_iter().map(scored).fold((now, 1.0), better);
        // Each step adds the instance that helps more, up to twice as many in all.
        let add_one = |(at, _): &(Layout, f64)| {
            let prefill = scored(Layout { prefills: at.prefills + 1, ..*at });
            let decode = scored(Layout { decodes: at.decodes + 1, ..*at });
            Some(better(prefill, decode))
        };
        let grown = std::iter::successors(Some((now, 1.0)), add_one)
            .take(1 + (now.prefills + now.decodes) as usize);
        let (layout, gain) = match [split].into_iter().chain(grown).find(|x| x.1 >= WORTH_A_CHANGE)
        {
            Some(found) => found,
            None => {
                let text = format!(
                    "{verdict}, but few requests wait: more instances would help only if clients sent more at once"
                );
                return Self::plain(limit, text);
            }
        };
        let means = if layout == split.0 {
            "on the same GPUs"
        } else {
            "and no split of the same GPUs does much better"
        };
        let text =
            format!("{verdict}: {layout} would serve about {gain:.1}× as much as {now}, {means}");
        Self::plain(limit, text).with(layout, gain)
    }

    fn for_uneven_load(limit: Limit, role: Role) -> Self {
        let text = format!(
            "{} is the limit, though it has room at other times or on other ranks: look for bursts, broken pairs, or an adapter that few instances have",
            role.name()
        );
        Self::plain(limit, text)
    }

    fn for_misses(Attainment { missed_ttft, missed_tpot, .. }: &Attainment) -> Option<Self> {
        let prefill = missed_ttft.prefill + missed_tpot.prefill;
        let decode = missed_ttft.decode + missed_tpot.decode;
        let (limit, role) = if prefill > decode {
            (Limit::Prefill, Role::Prefill)
        } else {
            (Limit::Decode, Role::Decode)
        };
        let text = format!(
            "{} is the limit: it is not full, but {:.0}% of requests miss a target there",
            role.name(),
            100.0 * prefill.max(decode)
        );
        (prefill + decode >= MANY_LATE).then(|| Self::plain(limit, text))
    }

    fn for_spare_room(forecast: &Forecast) -> Self {
        let now = forecast.measured;
        let prefills = (1..now.prefills).find(|&prefills| {
            forecast.prefill_full_at(Layout { prefills, ..now }, 1.0) <= COMFORTABLE
        });
        let decodes = (1..now.decodes).find(|&decodes| {
            forecast.decode_full_at(Layout { decodes, ..now }, 1.0) <= COMFORTABLE
        });
        let smaller = Layout {
            prefills: prefills.unwrap_or(now.prefills),
            decodes: decodes.unwrap_or(now.decodes),
        };
        let verdict =
            format!("neither side is the limit: {now} has room for more requests at once");
        if smaller == now {
            return Self::plain(Limit::Neither, verdict);
        }
        let text = format!("{verdict}, and {smaller} would keep up with these");
        Self::plain(Limit::Neither, text).with(smaller, 1.0)
    }
}
