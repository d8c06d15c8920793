//! Tells two engines that ping with one HTTP address from one engine that has restarted.
//!
//! Either way the ping changes. But only with two engines does the earlier ping come again.

use std::time::{Duration, Instant};

use crate::moriio::{Registration, Role};

/// An engine pings every 3 s, so after this long it has stopped.
pub const PING_SILENCE: Duration = Duration::from_secs(10);
const MOST_KEPT: usize = 16;

/// The other pings that have named a member's address lately.
#[derive(Debug, Clone, Default)]
pub struct Rivals(Vec<Rival>);

#[derive(Debug, Clone)]
struct Rival {
    ping: Registration,
    heard: Instant,
    /// It has been heard since the member took its place.
    is_back: bool,
}

pub fn is_recent(ping: Instant, now: Instant) -> bool {
    now.saturating_duration_since(ping) <= PING_SILENCE
}

impl Rivals {
    pub fn are_back(&self) -> bool {
        self.0.iter().any(|rival| rival.is_back)
    }

    pub fn claim(&self, role: Role) -> bool {
        self.0.iter().any(|rival| rival.is_back && rival.ping.role == role)
    }

    pub fn have(&self, ping: &Registration, now: Instant) -> bool {
        self.0.iter().any(|rival| rival.ping == *ping && is_recent(rival.heard, now))
    }

    pub fn note_replaced(&mut self, ping: Registration, heard: Instant) {
        self.note(Rival { ping, heard, is_back: false });
    }

    pub fn note_back(&mut self, ping: Registration, heard: Instant) {
        self.note(Rival { ping, heard, is_back: true });
    }

    fn note(&mut self, rival: Rival) {
        self.remove(&rival.ping);
        self.0.insert(0, rival);
        self.0.truncate(MOST_KEPT);
    }

    pub fn remove(&mut self, ping: &Registration) {
        self.0.retain(|rival| rival.ping != *ping);
    }

    pub fn forget_silent(&mut self, now: Instant) {
        self.0.retain(|rival| is_recent(rival.heard, now));
    }
}
