//! Frees a hand-off that no frame can release, by a one-token decode whose answer is dropped.

use super::cleanup::{Cleanup, CleanupStage};
use super::context::Context;
use super::messages::{Action, Note, Release};
use crate::fleet::{RankRef, mismatch};
use crate::moriio::{Mode, Role};
use crate::openai::{Leg, Sequence};

const MOST_SPARE_DECODES: usize = 3;

impl Cleanup {
    pub(super) fn spare_decodes(&self, context: &Context) -> Vec<RankRef> {
        // In WRITE, prefill is bound to the decode that it was told of.
        if self.transfer.mode() == Mode::Write {
            return Vec::new();
        }
        let assigned = &self.transfer.decode_rank.instance;
        let model = context.work.request.model.as_deref();
        let fits = context.surroundings.serving(Role::Decode).into_iter().filter(|other| {
            other.id != assigned.id
                && other.capabilities == assigned.capabilities
                && model.is_none_or(|model| other.may_serve(model))
                && mismatch(&self.transfer.prefill_rank.instance, other).is_none()
        });
        fits.map(|instance| RankRef { instance, rank: 0 }).take(MOST_SPARE_DECODES).collect()
    }

    pub(super) fn connect_discard(&mut self, context: &mut Context) {
        let Some(decode) = self.discard_at.last() else {
            tracing::warn!(
                "{} keeps the blocks of {}: no decode could collect them",
                self.transfer.prefill_rank.instance.name(),
                self.transfer.id
            );
            return self.finish(context);
        };
        context.act(Action::Connect(self.transfer.leg(Role::Decode), decode.clone()));
        self.stage = CleanupStage::ConnectingDiscard;
    }

    pub(super) fn send_discard(&mut self, context: &mut Context) {
        // A late read could leave freed memory in decode's prefix cache.
        let Some(decode) = self.discard_at.pop().filter(|_| !self.transfer.has_expired(context))
        else {
            return self.finish(context);
        };
        // An old WRITE decode hangs on a prompt of one token, and any prompt frees one block.
        let one_token = self.transfer.prefilled().is_some_and(|x| x.usage.prompt.tokens == Some(1));
        let sequence = match self.transfer.mode() {
            Mode::Write if one_token => Sequence::of_two_tokens(),
            _ => context.work.sequence.clone(),
        };
        let sequence = sequence.in_cache(self.transfer.cache_on(&decode));
        let (id, params) = self.transfer.decode_leg(&decode);
        let leg = self.transfer.leg(Role::Decode);
        context.act(Action::Send { leg, to: decode, id, sequence, body: Leg::Discard(params) });
        context.note(Note::Released(Release::DiscardedDecode));
        self.wait(CleanupStage::Discarding, context.now + context.work.rules.first_token_timeout);
    }
}
