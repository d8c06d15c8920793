//! The whole fleet's last hour: how its requests fared, and what happened to it when.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::LONGEST_WINDOW;
use super::latencies::{Latencies, Percentiles, Timing};
use crate::schedule::Targets;

const POINT: Duration = Duration::from_secs(5);
/// A longer window joins points, so that each has enough requests for a percentile.
const MOST_SHOWN_POINTS: u32 = 120;
const MOST_EVENTS: usize = 512;

#[derive(Debug, Clone)]
struct Point {
    began: Instant,
    latencies: Latencies,
    output_tokens: u64,
}

#[derive(Debug, Clone, Serialize)]
pub struct FleetEvent {
    pub text: String,
    pub is_fault: bool,
}

/// The requests that ended in one span of time.
#[derive(Debug, Serialize)]
pub struct SpanFigures {
    requests: u64,
    failed: u64,
    output_tokens: u64,
    ttft_secs: Option<Percentiles>,
    tpot_secs: Option<Percentiles>,
    pub in_time: Option<f64>,
}

#[derive(Debug, Serialize)]
struct DatedEvent {
    age_secs: f64,
    #[serde(flatten)]
    event: FleetEvent,
}

/// The document at `/timeline`.
#[derive(Debug, Serialize)]
pub struct TimelineDocument {
    point_secs: f64,
    /// The oldest is first, and the last ends now.
    points: Vec<SpanFigures>,
    last_minute: SpanFigures,
    target_ttft_secs: Option<f64>,
    target_tpot_secs: Option<f64>,
    /// The latest is first.
    events: Vec<DatedEvent>,
}

#[derive(Debug, Clone, Default)]
pub struct Timeline {
    /// A clone shares them, so that a document is worked out with no lock held.
    points: VecDeque<Arc<Point>>,
    events: VecDeque<(Instant, FleetEvent)>,
}

impl Timeline {
    /// A `timing` of `None` is a request that failed.
    pub fn record(&mut self, timing: Option<Timing>, targets: Targets, tokens: u64, now: Instant) {
        if self.points.back().is_none_or(|point| now >= point.began + POINT) {
            self.points.retain(|point| now < point.began + LONGEST_WINDOW);
            self.points.push_back(Arc::new(Point {
                began: now,
                latencies: Latencies::default(),
                output_tokens: 0,
            }));
        }
        if let Some(point) = self.points.back_mut().map(Arc::make_mut) {
            point.latencies.record(timing, targets);
            point.output_tokens += tokens;
        }
    }

    pub fn record_event(&mut self, event: FleetEvent, now: Instant) {
        self.events.push_front((now, event));
        self.events.truncate(MOST_EVENTS);
    }

    /// Of the points whose age is in `ages`.
    fn figures(&self, ages: std::ops::Range<Duration>, now: Instant) -> SpanFigures {
        let [first, end] = [ages.end, ages.start].map(|age| {
            self.points.partition_point(|point| now.saturating_duration_since(point.began) >= age)
        });
        let mut all = Latencies::default();
        self.points.range(first..end).for_each(|point| all.add(&point.latencies));
        SpanFigures {
            requests: all.requests(),
            failed: all.failed(),
            output_tokens: self.points.range(first..end).map(|point| point.output_tokens).sum(),
            ttft_secs: all.ttft(),
            tpot_secs: all.tpot(),
            in_time: all.attainment(None).map(|attainment| attainment.in_time),
        }
    }

    pub fn last_minute(&self, now: Instant) -> SpanFigures {
        self.figures(Duration::ZERO..Duration::from_secs(60), now)
    }

    pub fn document(&self, window: Duration, targets: Targets, now: Instant) -> TimelineDocument {
        let each = (window / MOST_SHOWN_POINTS).max(2 * POINT);
        let count = window.div_duration_f64(each).ceil() as u32;
        let events =
            self.events.iter().map(|(at, event)| (now.saturating_duration_since(*at), event));
        let dated = |(age, event): (Duration, &FleetEvent)| DatedEvent {
            age_secs: age.as_secs_f64().round(),
            event: event.clone(),
        };
        TimelineDocument {
            point_secs: each.as_secs_f64(),
            points: (0..count).rev().map(|x| self.figures(x * each..(x + 1) * each, now)).collect(),
            last_minute: self.last_minute(now),
            target_ttft_secs: targets.ttft.map(|x| x.as_secs_f64()),
            target_tpot_secs: targets.tpot.map(|x| x.as_secs_f64()),
            events: events.take_while(|(age, _)| *age < window).map(dated).collect(),
        }
    }
}
