//! Drives one machine, and checks each action against the model engines.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use http::{HeaderMap, StatusCode};
use serde_json::json;

use super::engines::{Blocks, DEFER_TIMEOUT, ModelTransfer};
use super::world::World;
use crate::attempt::{Progress, Ticket};
use crate::fleet::{RankRef, test_instance};
use crate::health::Evidence;
use crate::moriio::{Mode, Role};
use crate::openai::{Leg, Limits, Request, Route, Sequence};
use crate::request::*;
use crate::schedule::{Assignment, Demand, Placement, Reason, Shape};

pub const TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Debug)]
pub enum Link {
    Connecting,
    Idle,
    Running { body: Leg, sent: Instant },
}

pub struct Run {
    pub machine: Machine,
    pub world: World,
    pub streamed: bool,
    mode: Mode,
    minor: u32,
    pub submitted: Option<Demand>,
    pub asked: bool,
    pub links: BTreeMap<(Ticket, Role), Link>,
    pub transfers: BTreeMap<Ticket, ModelTransfer>,
    /// The shares of load that the scheduler still counts.
    pub shares: BTreeSet<(Ticket, Role)>,
    pub placements: Vec<Shape>,
    /// The request id of each attempt.
    ids: Vec<String>,
    blamed: bool,
    /// The role that answered, or the status and message of the failure.
    pub result: Option<Result<Role, String>>,
}

pub fn reply(status: u16, body: serde_json::Value) -> Reply {
    let status = StatusCode::from_u16(status).unwrap();
    Reply { status, headers: HeaderMap::new(), body: body.to_string().into() }
}

impl Run {
    pub fn new(mode: Mode, minor: u32, streamed: bool, max_attempts: u32) -> Self {
        let body = json!({"prompt": "two words", "max_tokens": 1000, "stream": streamed});
        let limits = Limits { max_depth: 8, max_sequences: 1, split_remote_media: false };
        let work = Work {
            targets: Default::default(),
            request: Request::parse(Route::Completions, body.to_string().into(), limits)
                .unwrap()
                .into(),
            sequence: Sequence::default(),
            precedence: Default::default(),
            session: None,
            conversation: None,
            target: Target::Fleet,
            avoid: Vec::new(),
            rules: Rules {
                prefill_timeout: TIMEOUT,
                first_token_timeout: TIMEOUT,
                defer_timeout: DEFER_TIMEOUT,
                max_attempts,
                max_reply_bytes: usize::MAX,
                writes_in_sequence: Some(false),
            },
        };
        let began = Instant::now();
        let world = World {
            now: began,
            began,
            evidence: Evidence::default(),
            loss: None,
            engines_work: false,
            prefill_died: false,
            retries_left: Cell::new(100),
        };
        let mut run = Self {
            machine: Machine::new(work, world.now, &world),
            world,
            streamed,
            mode,
            minor,
            submitted: None,
            asked: false,
            links: BTreeMap::new(),
            transfers: BTreeMap::new(),
            shares: BTreeSet::new(),
            placements: Vec::new(),
            ids: Vec::new(),
            blamed: false,
            result: None,
        };
        run.perform_actions();
        run
    }

    pub fn handle(&mut self, input: Input) {
        self.machine.handle(input, self.world.now, &self.world);
        self.perform_actions();
    }

    fn perform_actions(&mut self) {
        while let Some(action) = self.machine.poll_action() {
            self.perform(action);
        }
        if std::mem::take(&mut self.blamed) {
            self.handle(Input::Blamed);
        }
    }

    fn perform(&mut self, action: Action) {
        let now = self.world.now;
        match action {
            Action::Submit(demand) => assert!(self.submitted.replace(demand).is_none()),
            Action::Ask(_) => self.asked = true,
            Action::Withdraw => {
                self.submitted = None;
                self.asked = false;
            }
            Action::Connect(leg, _) => {
                assert!(self.links.insert((leg.ticket, leg.role), Link::Connecting).is_none())
            }
            Action::Send { leg, body, .. } => {
                let before =
                    self.links.insert((leg.ticket, leg.role), Link::Running { body, sent: now });
                assert!(matches!(before, Some(Link::Idle)), "sent on {before:?}");
            }
            Action::Close(leg) => self.close(leg),
            Action::Notify { frame, .. } => {
                // The frame names its transfer by a nonce, which the legs' ids end in too.
                let ticket = self.ticket_named_in(&frame);
                self.transfers.get_mut(&ticket).unwrap().receive_frame(&frame, now);
            }
            Action::NotifyLater { at, frame, .. } => {
                let ticket = self.ticket_named_in(&frame);
                self.transfers.get_mut(&ticket).unwrap().receive_frame(&frame, at);
            }
            Action::Report(ticket, progress) => self.shares.retain(|(held, role)| {
                *held != ticket
                    || !match progress {
                        Progress::Prefilled(_) => *role == Role::Prefill,
                        Progress::Ended(ended) | Progress::Completed(ended) => *role == ended,
                        _ => progress == Progress::Cancelled,
                    }
            }),
            Action::Answer(answered) => {
                let LegId { ticket, role } = answered.leg;
                if let Some(transfer) = self.transfers.get(&ticket) {
                    assert!(
                        matches!(transfer.started, Some((_, true))),
                        "wrong text: {transfer:?}"
                    );
                }
                if matches!(answered.output, Output::Stream) {
                    assert!(self.shares.remove(&(ticket, role)), "a stream must count as load");
                }
                assert_eq!(self.result.replace(Ok(role)), None);
            }
            Action::Fail(failure) => {
                let told = match failure {
                    Failure::Proxy(error) => format!("{} {error}", error.status.as_u16()),
                    Failure::Engine(reply) => reply.status.as_u16().to_string(),
                };
                assert_eq!(self.result.replace(Err(told)), None);
            }
            Action::Note(Note::Attempt { id, .. }) => self.ids.push(id.to_string()),
            Action::Blame(..) => self.blamed = true,
            Action::Warn(..) | Action::Confirm(_) | Action::Note(_) => {}
        }
    }

    fn ticket_named_in(&self, frame: &[u8]) -> Ticket {
        let frame = String::from_utf8_lossy(frame);
        let attempt = self.ids.iter().position(|id| frame.contains(&id[id.len() - 32..]));
        Ticket(attempt.unwrap() as u64)
    }

    fn close(&mut self, LegId { ticket, role }: LegId) {
        let now = self.world.now;
        let Some(Link::Running { sent, .. }) = self.links.remove(&(ticket, role)) else { return };
        let Some(transfer) = self.transfers.get_mut(&ticket) else { return };
        let hung = now >= sent + TIMEOUT;
        match role {
            Role::Prefill => assert!(hung, "closing a prefill races with its hand-over"),
            Role::Decode if transfer.closes_cleanly() && transfer.is_held(now) => {
                transfer.blocks = Blocks::Freed
            }
            // With no hand-off, such a decode can never start, and there is nothing to wait for.
            Role::Decode => assert!(
                hung || transfer.closes_cleanly()
                    || transfer.uncertain
                    || transfer.blocks == Blocks::NotComputed,
                "0.{} may die or leak when closed early: {transfer:?}",
                self.minor
            ),
        }
    }

    fn rank(&self, role: Role) -> RankRef {
        let version = format!("0.{}.0", self.minor);
        let instance = test_instance(role as u16, role, &version, |ping| ping.mode = self.mode);
        RankRef { instance: instance.into(), rank: 0 }
    }

    /// Gives the waiting demand the first of its shapes that this version can serve.
    pub fn place(&mut self) {
        let decode_alone_from = if self.mode == Mode::Read { 33 } else { 32 };
        let able = |shape: &Shape| match shape {
            Shape::Pair => true,
            Shape::Single(Role::Prefill) => self.mode == Mode::Read || self.minor >= 28,
            Shape::Single(Role::Decode) => self.minor >= decode_alone_from,
        };
        let shape = self.submitted.take().unwrap().shapes.iter().copied().find(able).unwrap();
        // Numbered as attempts are. A placement that never became one is used again.
        let ticket = Ticket(self.ids.len() as u64);
        self.transfers.remove(&ticket);
        let assignment = match shape {
            Shape::Pair => {
                self.transfers.insert(ticket, ModelTransfer::new(self.mode, self.minor));
                self.shares.extend([(ticket, Role::Prefill), (ticket, Role::Decode)]);
                Assignment::Pair {
                    prefill: self.rank(Role::Prefill),
                    decode: self.rank(Role::Decode),
                }
            }
            Shape::Single(role) => {
                self.shares.insert((ticket, role));
                Assignment::Single { rank: self.rank(role) }
            }
        };
        self.placements.push(shape);
        self.handle(Input::Placed(Placement {
            awaited_decode: false,
            ticket,
            assignment,
            reason: Reason::NewPrompt,
            patience: None,
            prompt_tokens: 3,
            expected_hit_tokens: 0,
            reusable_tokens: 0,
            longest_prompt: u64::MAX,
            explanation: String::new(),
            decode_cache: None,
        }));
    }

    pub fn tell(&mut self, yes: bool) {
        self.asked = false;
        self.handle(Input::Told(yes));
    }

    pub fn connect(&mut self, (ticket, role): (Ticket, Role)) {
        self.links.insert((ticket, role), Link::Idle);
        self.handle(Input::Connected(LegId { ticket, role }));
    }

    pub fn end_leg(&mut self, (ticket, role): (Ticket, Role), result: Result<Output, LegError>) {
        self.links.remove(&(ticket, role)).unwrap();
        self.handle(Input::LegEnded(LegId { ticket, role }, result));
    }

    pub fn finish_prefill(&mut self, ticket: Ticket) {
        self.transfers.get_mut(&ticket).unwrap().blocks = Blocks::Held { since: self.world.now };
    }

    pub fn deliver_hand_off(&mut self, ticket: Ticket) {
        let params = json!({"remote_block_ids": [1], "remote_engine_id": "a"});
        let body = json!({"usage": {"prompt_tokens": 2}, "kv_transfer_params": params});
        self.end_leg((ticket, Role::Prefill), Ok(Output::Whole(reply(200, body))));
    }

    pub fn deliver_output(&mut self, leg: (Ticket, Role)) {
        let discarded = matches!(self.links[&leg], Link::Running { body: Leg::Discard(_), .. });
        let whole = || Output::Whole(reply(200, json!({})));
        self.end_leg(leg, Ok(if self.streamed && !discarded { Output::Stream } else { whole() }));
    }

    /// Lets time pass with every timer firing when it is due.
    pub fn pass(&mut self, time: Duration) {
        let end = self.world.now + time;
        while let Some(timeout) = self.machine.poll_timeout().filter(|timeout| *timeout <= end) {
            self.world.now = self.world.now.max(timeout);
            self.handle(Input::Timeout);
        }
        self.world.now = end;
    }

    /// Places, asks and connects, until the sequence waits for an engine to compute.
    pub fn proceed(&mut self) {
        loop {
            let connecting = self.links.iter().find(|(_, link)| matches!(link, Link::Connecting));
            match connecting.map(|(leg, _)| *leg) {
                Some(leg) => self.connect(leg),
                None if self.submitted.is_some() => self.place(),
                None if self.asked => self.tell(true),
                None => return,
            }
        }
    }
}
