//! An attempt on a pair, for as long as a client waits for it.

use super::context::Context;
use super::failure::{Lateness, LegFailure};
use super::shapes::engines;
use super::transfer::{DecodeLeg, Prefilled, Transfer};
use super::{Action, Answered, Input, LegError, Note, Output, Reply};
use crate::attempt::Progress;
use crate::fleet::RankRef;
use crate::json::{Object, literal};
use crate::moriio::{Mode, RequestId, Role};
use crate::openai::{Leg, Plan, PrefillUsage};
use crate::schedule::Placement;

/// `Ok(None)` while the attempt goes on.
type Step = Result<Option<Answered>, LegFailure>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum PairStage {
    ConnectingPrefill,
    /// For WRITE's legs at once. Neither is sent until both are connected, because each would
    /// wait for good for a peer that is dead.
    ConnectingBoth,
    Prefilling,
    /// For legs in sequence, once prefill has handed over.
    ConnectingDecode,
    Decoding,
}

pub(super) struct PairAttempt {
    pub transfer: Transfer,
    pub stage: PairStage,
    plan: Plan,
    /// The longest that the pair's checks cover.
    longest_prompt: u64,

    /// It can differ from the prefill leg's.
    decode_id: Option<RequestId>,
    /// A whole answer that came before prefill's reply.
    early_answer: Option<Box<Reply>>,
    /// A READ decode is known to have begun before prefill could free the blocks.
    pub read_in_time: bool,
    /// A WRITE decode has been told to wait no longer.
    pub has_failed_push: bool,
}

impl PairAttempt {
    pub fn start(
        placement: &Placement,
        prefill: RankRef,
        decode: RankRef,
        plan: Plan,
        context: &mut Context,
    ) -> Self {
        let transfer = Transfer::new(placement, prefill.clone(), decode, context);
        context.act(Action::Connect(transfer.leg(Role::Prefill), prefill));
        Self {
            transfer,
            stage: PairStage::ConnectingPrefill,
            plan,
            longest_prompt: placement.longest_prompt,

            decode_id: None,
            early_answer: None,
            read_in_time: false,
            has_failed_push: false,
        }
    }

    pub fn at_prefill(&self, error: LegError) -> LegFailure {
        LegFailure { at: self.transfer.prefill_rank.clone(), error }
    }

    pub fn at_decode(&self, error: LegError) -> LegFailure {
        LegFailure { at: self.transfer.decode_rank.clone(), error }
    }

    pub fn handle(&mut self, input: Input, context: &mut Context) -> Step {
        match (input, self.stage) {
            (Input::Connected(_), _) => self.on_connected(context),
            // Nothing was sent on this leg, so its engine holds nothing.
            (Input::LegEnded(_, Err(error)), PairStage::ConnectingPrefill) => {
                Err(self.at_prefill(error))
            }
            (
                Input::LegEnded(_, Err(error)),
                PairStage::ConnectingBoth | PairStage::ConnectingDecode,
            ) => Err(self.at_decode(error)),
            (Input::LegEnded(leg, result), _) => match leg.role {
                Role::Prefill => self.on_prefill_ended(result, context),
                Role::Decode => self.on_decode_ended(result, context),
            },
            _ => self.on_timeout(context).map(|()| None),
        }
    }

    fn connect_decode(&mut self, stage: PairStage, context: &mut Context) {
        let transfer = &self.transfer;
        context.act(Action::Connect(transfer.leg(Role::Decode), transfer.decode_rank.clone()));
        self.stage = stage;
    }

    fn send_decode(&mut self, context: &mut Context) {
        let transfer = &mut self.transfer;
        let (id, params) = transfer.decode_leg(&transfer.decode_rank);
        context.act(Action::Send {
            leg: transfer.leg(Role::Decode),
            to: transfer.decode_rank.clone(),
            id: id.clone(),
            sequence: context
                .work
                .sequence
                .clone()
                .in_cache(transfer.cache_on(&transfer.decode_rank)),
            body: Leg::Decode(params),
        });
        transfer.decode = DecodeLeg::Running;
        self.decode_id = Some(id);
        self.transfer.decode_sent = Some(context.now);
    }

    fn on_connected(&mut self, context: &mut Context) -> Step {
        match self.stage {
            PairStage::ConnectingPrefill if self.plan == Plan::AtOnce => {
                self.connect_decode(PairStage::ConnectingBoth, context);
            }
            PairStage::ConnectingPrefill | PairStage::ConnectingBoth => {
                if self.plan == Plan::AtOnce {
                    self.send_decode(context);
                    context.report(self.transfer.ticket, Progress::DecodeSentEarly);
                }
                self.transfer.send_prefill(self.plan == Plan::InSequenceWithIds, context);
                self.stage = PairStage::Prefilling;
            }
            PairStage::ConnectingDecode if self.transfer.has_expired(context) => {
                return Err(self.at_decode(LegError::Late(Lateness::Unsent)));
            }
            PairStage::ConnectingDecode => {
                self.send_decode(context);
                self.await_decode(context);
            }
            PairStage::Prefilling | PairStage::Decoding => {}
        }
        Ok(None)
    }

    fn await_decode(&mut self, context: &mut Context) {
        let streamed = context.shows_first_token();
        context.report(self.transfer.ticket, Progress::HandedOff { streamed });
        self.stage = PairStage::Decoding;
        self.set_decode_timers(context);
    }

    fn on_prefill_ended(
        &mut self,
        result: Result<Output, LegError>,
        context: &mut Context,
    ) -> Step {
        let usage = self.transfer.end_prefill(result, context).map_err(|x| self.at_prefill(x))?;
        // It was placed by an estimate of its length.
        let unchecked = usage.prompt.tokens.filter(|tokens| *tokens > self.longest_prompt);
        if let Some(tokens) = unchecked.filter(|_| self.plan != Plan::PrefillAnswers) {
            return Err(self.at_decode(LegError::Unchecked(tokens)));
        }
        if let Some(reply) = self.early_answer.take() {
            return Ok(Some(self.decodes_answer(Output::Whole(*reply), context)));
        }
        match self.plan {
            Plan::AtOnce => self.await_decode(context),
            Plan::PrefillAnswers => {
                return Ok(self.transfer.prefilled().map(|x| self.prefills_answer(x)));
            }
            _ if self.is_unfit_for_decode(usage, context) => {
                return Err(self.at_decode(LegError::UnfitPrompt));
            }
            _ => self.connect_decode(PairStage::ConnectingDecode, context),
        }
        Ok(None)
    }

    fn is_unfit_for_decode(&self, usage: PrefillUsage, context: &Context) -> bool {
        let Transfer { prefill_rank, decode_rank, .. } = &self.transfer;
        let engines = engines(&prefill_rank.instance, &decode_rank.instance);
        usage
            .prompt
            .tokens
            .is_some_and(|tokens| engines.is_unfit(tokens, context.work.request.limit))
    }

    fn on_decode_ended(&mut self, result: Result<Output, LegError>, context: &mut Context) -> Step {
        self.transfer.end_decode(&result);
        match result.map_err(|error| self.at_decode(error))? {
            // A WRITE prefill that ends early frees its blocks before it pushes them, so hold
            // decode's answer until prefill has confirmed the hand-off.
            Output::Whole(reply) if self.stage == PairStage::Prefilling => {
                self.early_answer = Some(Box::new(reply));
                Ok(None)
            }
            output => {
                // A proxy that was paused cannot tell how long this output has been waiting.
                if self.transfer.mode() == Mode::Read {
                    self.check_read(context)?;
                }
                Ok(Some(self.decodes_answer(output, context)))
            }
        }
    }

    fn decodes_answer(&self, output: Output, context: &mut Context) -> Answered {
        let transfer = &self.transfer;
        let prefill_usage = transfer.prefilled().map(|prefilled| prefilled.usage);
        if matches!(output, Output::Stream) {
            let replied =
                if prefill_usage.is_some() { transfer.prefill_ended } else { context.now };
            context.note(Note::FirstToken {
                prefill: transfer.prefill_rank.clone(),
                decode: transfer.decode_rank.clone(),
                took: context.now.saturating_duration_since(replied),
            });
        }
        Answered {
            leg: transfer.leg(Role::Decode),
            rank: transfer.decode_rank.clone(),
            id: self.decode_id.as_ref().unwrap_or(&transfer.prefill_id).clone(),
            output,
            prefill_usage,
        }
    }

    fn prefills_answer(&self, prefilled: &Prefilled) -> Answered {
        let mut reply = prefilled.reply.clone();
        if let Ok(body) = Object::parse(reply.body.clone()) {
            reply.body = body.edited(&[("kv_transfer_params", Some(literal("null")))]);
        }
        Answered {
            leg: self.transfer.leg(Role::Prefill),
            rank: self.transfer.prefill_rank.clone(),
            id: self.transfer.prefill_id.clone(),
            output: Output::Whole(reply),
            prefill_usage: Some(PrefillUsage::default()),
        }
    }
}
