//! The connection to one peer, and how far that peer has got.

use std::time::{Duration, Instant};

use prometheus_client::metrics::counter::Counter;

use super::wire::{self, Acknowledgement, Header};
use crate::replica::{Position, ReplicaId, TIME_TO_LIVE};

/// A recap can be megabytes, so this bounds what a peer can ask for.
const RECAP_AT_MOST_EVERY: Duration = Duration::from_secs(1);
/// Each greeting has one answer, so only a peer that misbehaves leaves more.
const MOST_ANSWERS_READ: usize = 64;

pub struct Peer {
    socket: zmq::Socket,
    own: ReplicaId,
    sent_bytes: Counter,
    /// Who last answered.
    pub id: Option<ReplicaId>,
    /// When that was, or else when it was first dialled.
    answered: Instant,
    number: u64,
    /// It has been sent a recap, and all the news since.
    pub follows: bool,
    asks_for_recap: bool,
    /// When its last recap began, and with which batch.
    recap: Option<(Instant, u64)>,
}

impl Peer {
    pub fn new(socket: zmq::Socket, own: ReplicaId, sent_bytes: Counter, now: Instant) -> Self {
        Self {
            socket,
            own,
            sent_bytes,
            id: None,
            answered: now,
            // Two addresses may lead to one replica, which must not take one's batch for the other's.
            number: fastrand::u64(..1 << 31),
            follows: false,
            asks_for_recap: false,
            recap: None,
        }
    }

    pub fn is_silent(&self, now: Instant) -> bool {
        now > self.answered + TIME_TO_LIVE
    }

    pub fn read_answers(&mut self, now: Instant) {
        for _ in 0..MOST_ANSWERS_READ {
            let Ok(frame) = self.socket.recv_msg(zmq::DONTWAIT) else { break };
            let Ok(answer) = wire::read::<Acknowledgement>(&mut &frame[..]) else { continue };
            self.id = Some(answer.from);
            self.answered = now;
            if self.recap.is_none_or(|(_, first)| answer.number >= first) {
                self.asks_for_recap = !answer.is_up_to_date;
            }
        }
        // So that news does not pile up for one that has stopped reading.
        if self.is_silent(now) {
            self.asks_for_recap = false;
            self.leave_behind();
        }
    }

    pub fn is_due_a_recap(&self, now: Instant) -> bool {
        self.asks_for_recap && self.recap.is_none_or(|(then, _)| now >= then + RECAP_AT_MOST_EVERY)
    }

    /// Sends it no more news. The gap in the numbers makes it ask for a recap.
    pub fn leave_behind(&mut self) {
        self.number += u64::from(std::mem::take(&mut self.follows));
    }

    fn send(&mut self, starts_recap: bool, wants_answer: bool, items: &[u8]) {
        self.number += 1;
        let position = Position { from: self.own, number: self.number, starts_recap };
        let mut body = Vec::new();
        wire::write(&mut body, &Header { position, wants_answer });
        body.extend_from_slice(items);
        let frames = [wire::MARKER, &body];
        if self.socket.send_multipart(frames, zmq::DONTWAIT).is_ok() {
            self.sent_bytes.inc_by(frames.iter().map(|frame| frame.len() as u64).sum());
        } else {
            self.leave_behind();
        }
    }

    pub fn greet(&mut self) {
        self.send(false, true, &[]);
    }

    pub fn send_news(&mut self, batches: &[Vec<u8>]) {
        for batch in batches {
            if self.follows {
                self.send(false, false, batch);
            }
        }
    }

    pub fn send_recap(&mut self, batches: &[Vec<u8>], now: Instant) {
        self.follows = true;
        self.asks_for_recap = false;
        self.send(true, false, &[]);
        self.recap = Some((now, self.number));
        self.send_news(batches);
    }
}
