//! Generated orders of events, for each mode and each class of version.

use std::io;
use std::time::Duration;

use fastrand::Rng;
use serde_json::json;

use super::engines::Blocks;
use super::run::{Link, Run, reply};
use crate::attempt::Ticket;
use crate::error::ApiError;
use crate::health::{Cause, Evidence, Loss};
use crate::moriio::{Mode, Role};
use crate::openai::Leg;
use crate::request::{Break, Input, LegError, Output, Unplaced};

const VERSION_CLASSES: [u32; 10] = [19, 21, 23, 24, 27, 28, 31, 32, 33, 35];
const SEEDS: u64 = 250;
const MOST_STEPS: usize = 2000;

fn any_failure(rng: &mut Rng) -> LegError {
    match rng.u8(..5) {
        0 => LegError::Status(Box::new(reply(400, json!({})))),
        1 => LegError::Status(Box::new(reply(500, json!({})))),
        2 => LegError::Stale,
        3 => LegError::Aborted,
        _ => LegError::Broken(Break::NoToken),
    }
}

struct Chaos {
    run: Run,
    rng: Rng,
    client_left: bool,
    /// Time passed unwatched, so the machine may take a hand-off to be older than it is.
    was_paused: bool,
}

impl Chaos {
    fn maybe_pause(&mut self) {
        if self.rng.u8(..12) == 0 {
            self.was_paused = true;
            self.run.world.now += Duration::from_secs(self.rng.u64(3..100));
            // A paused process may wake to its timers or to its sockets first.
            if self.rng.bool() {
                self.run.handle(Input::Timeout);
            }
        }
    }

    fn step_prefill(&mut self, ticket: Ticket) {
        let leg = (ticket, Role::Prefill);
        match self.rng.u8(..8) {
            0 => {
                let error = any_failure(&mut self.rng);
                // It may have finished, and only its reply been lost.
                if !error.is_rejection() && self.rng.bool() {
                    self.run.finish_prefill(ticket);
                    self.run.transfers.get_mut(&ticket).unwrap().uncertain = true;
                }
                self.run.end_leg(leg, Err(error));
            }
            1 => self.run.end_leg(leg, Ok(Output::Whole(reply(200, json!({}))))),
            _ => {
                self.run.finish_prefill(ticket);
                // A WRITE decode's output can overtake prefill's reply.
                if self.run.links.contains_key(&(ticket, Role::Decode)) && self.rng.u8(..3) == 0 {
                    self.step_decode(ticket);
                }
                self.maybe_pause();
                if self.run.links.contains_key(&leg) {
                    self.run.deliver_hand_off(ticket);
                }
            }
        }
    }

    fn step_decode(&mut self, ticket: Ticket) {
        let leg = (ticket, Role::Decode);
        self.maybe_pause();
        if !matches!(self.run.links.get(&leg), Some(Link::Running { .. })) {
            return;
        }
        let now = self.run.world.now;
        let transfer = self.run.transfers.get_mut(&ticket).unwrap();
        if self.rng.u8(..6) == 0 || (transfer.told_to_fail && transfer.started.is_none()) {
            transfer.uncertain = true;
            return self.run.end_leg(leg, Err(any_failure(&mut self.rng)));
        }
        transfer.start_decode(now);
        let started = transfer.started.is_some();
        // A stream shows its token at once. An unstreamed leg may generate for long.
        if started && (self.run.streamed || self.rng.bool()) {
            self.maybe_pause();
            if self.run.links.contains_key(&leg) {
                self.run.deliver_output(leg);
            }
        }
    }

    fn step_link(&mut self, leg: (Ticket, Role)) {
        match &self.run.links[&leg] {
            Link::Idle => {}
            Link::Connecting if self.rng.u8(..8) == 0 => {
                // The only decode that could take a discarded leg may be the one that is gone.
                self.run.transfers.entry(leg.0).and_modify(|x| x.uncertain |= x.minor <= 22);
                let refused = LegError::Unreachable(io::ErrorKind::ConnectionRefused.into());
                self.run.end_leg(leg, Err(refused));
            }
            Link::Connecting => self.run.connect(leg),
            Link::Running { body: Leg::Prefill(_), .. } => self.step_prefill(leg.0),
            Link::Running { body: Leg::Plain { .. }, .. } if self.rng.u8(..4) == 0 => {
                self.run.end_leg(leg, Err(any_failure(&mut self.rng)));
            }
            Link::Running { body: Leg::Plain { .. }, .. } => self.run.deliver_output(leg),
            Link::Running { .. } => self.step_decode(leg.0),
        }
    }

    /// An empty queue is seen only once the latest leg has started, and not always then.
    fn update_evidence(&mut self) {
        let started = self.run.transfers.values().next_back().and_then(|x| x.started);
        self.run.world.evidence = Evidence {
            started_by: started.map(|(time, _)| time).filter(|_| self.rng.bool()),
            likely_started: self.rng.bool(),
            may_await_kv: started.is_none() && self.rng.bool(),
            push_is_overdue: started.is_none() && self.rng.bool(),
            rank_idle: started.is_none() && self.rng.bool(),
        };
    }

    fn step(&mut self) {
        self.run.world.evidence = Evidence::default();
        match self.rng.u8(..40) {
            0 if !self.client_left && self.run.result.is_none() => {
                self.client_left = true;
                self.run.handle(Input::ClientLeft);
            }
            1 if self.rng.u8(..4) == 0 => self.run.world.prefill_died = true,
            2..=9 => {
                self.update_evidence();
                let seconds = self.rng.choice([0.3, 1.0, 20.0, 59.0, 70.0, 400.0]).unwrap();
                self.run.pass(Duration::from_secs_f64(seconds));
            }
            10 if self.run.submitted.take().is_some() => {
                self.run.handle(Input::Unplaced(Unplaced::Refused(ApiError::unavailable("None."))));
            }
            11 => {
                let role = if self.rng.bool() { Role::Prefill } else { Role::Decode };
                let losses = [
                    Loss::Hung(role, self.run.world.now),
                    Loss::Down(role),
                    Loss::Pair(Cause::Failing),
                ];
                self.run.world.loss = self.rng.choice(losses);
                self.run.handle(Input::MayBeLost);
            }
            _ if self.run.submitted.is_some() => self.run.place(),
            _ if self.run.asked => self.run.tell(self.rng.u8(..8) > 0),
            _ => {
                let legs: Vec<_> = self.run.links.keys().copied().collect();
                self.rng.choice(legs).into_iter().for_each(|leg| self.step_link(leg));
            }
        }
    }

    fn run_to_the_end(&mut self) {
        for _ in 0..MOST_STEPS {
            let run = &self.run;
            if run.machine.is_done() {
                return;
            }
            // The driver bounds these by itself. A running leg is bounded only by a timer.
            let connecting = run.links.values().any(|link| matches!(link, Link::Connecting));
            let bounded = connecting || run.asked || run.submitted.is_some();
            assert!(bounded || run.machine.poll_timeout().is_some(), "it could wait for good");
            self.step();
        }
        panic!("it never ends");
    }

    fn check_nothing_is_left(&self) {
        let run = &self.run;
        assert!(self.client_left || run.result.is_some());
        assert!(run.links.is_empty() && run.submitted.is_none() && !run.asked, "{:?}", run.links);
        assert!(run.shares.is_empty(), "{:?} still count as load", run.shares);
        for transfer in run.transfers.values() {
            let Blocks::Held { since } = transfer.blocks else { continue };
            let about_to_expire =
                self.was_paused || run.world.now >= since + Duration::from_secs(50);
            let beyond_reach = transfer.uncertain && transfer.minor < 28;
            // Such a decode is given up on only when it has hung, and such a prefill has no timer.
            let decode_hung =
                transfer.minor <= 22 && run.world.now >= since + super::run::TIMEOUT / 2;
            assert!(
                (about_to_expire && transfer.minor >= 23) || beyond_reach || decode_hung,
                "leaked: {transfer:?}"
            );
        }
    }
}

#[test]
fn every_order_of_events_ends_with_the_right_text_and_the_blocks_freed() {
    for mode in [Mode::Read, Mode::Write] {
        for minor in VERSION_CLASSES {
            let mut answered = 0;
            for seed in 0..SEEDS {
                let mut rng = Rng::with_seed(seed);
                let mut run = Run::new(mode, minor, rng.bool(), rng.u32(1..5));
                run.world.engines_work = rng.u8(..4) == 0;
                run.world.retries_left.set(rng.u32(..4));
                let mut chaos = Chaos { run, rng, client_left: false, was_paused: false };
                // Shown only if the test fails, where the last line is the case.
                println!("{mode:?} 0.{minor}, seed {seed}");
                chaos.run_to_the_end();
                chaos.check_nothing_is_left();
                answered += u64::from(matches!(chaos.run.result, Some(Ok(_))));
            }
            assert!((SEEDS / 3..SEEDS).contains(&answered), "{mode:?} 0.{minor}: {answered}");
        }
    }
}
