//! Logs each of the fleet's problems once, when it has lasted long enough to be one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Rejections;
use crate::fleet::{Fleet, Problem};
use crate::placement::LiveFleet;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// For what a fleet also has while it starts, such as an engine that does not answer yet.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Seen {
    /// When each cause was first seen, until it has been logged.
    unlogged_since: HashMap<String, Option<Instant>>,
}

impl Seen {
    /// The lines that are due. A problem that ends and comes again is new.
    fn update(&mut self, problems: Vec<Problem>, now: Instant) -> Vec<String> {
        let earlier = std::mem::take(&mut self.unlogged_since);
        let mut lines = Vec::new();
        for problem in problems {
            // Even the others wait for a second look, so that one line names all who have them.
            let wait = if problem.may_pass { PATIENCE } else { LOOK_EVERY };
            let mut since = earlier.get(&problem.cause).copied().unwrap_or(Some(now));
            lines.extend(since.take_if(|since| now >= *since + wait).map(|_| problem.line()));
            self.unlogged_since.insert(problem.cause, since);
        }
        lines
    }
}

pub async fn run(fleet: Arc<LiveFleet>, rejections: Arc<Mutex<Rejections>>) {
    let mut seen = Seen::default();
    loop {
        let now = Instant::now();
        let dropped_pings = rejections.lock().latest_mistake(now);
        fleet.set_dropped_pings(dropped_pings);
        // A copy, so that looking for partners holds up nothing else.
        for line in seen.update(fleet.read(Fleet::clone).problems(), now) {
            tracing::warn!("{line}");
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_fleet_is_logged_once_and_not_at_the_start() {
        let (mut seen, start) = (Seen::default(), Instant::now());
        let logged = [0, 59, 60, 61, 600].map(|seconds| {
            seen.update(Fleet::default().problems(), start + Duration::from_secs(seconds)).len()
        });
        assert_eq!(logged, [0, 0, 1, 0, 0]);
    }
}
