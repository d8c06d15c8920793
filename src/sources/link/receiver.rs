//! Checks the batches that arrive, and hands their items to those whom they concern.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::ReplicaLink;
use super::wire::{self, Acknowledgement, BatchItem, Header, Malformed};

const REPEAT_WARNING_AFTER: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
enum HintRefusal {
    #[error("its address is not among those of --peer")]
    Stranger,
    #[error(transparent)]
    Malformed(#[from] Malformed),
}

pub struct HintReceiver {
    link: ReplicaLink,
    warned: Option<Instant>,
}

impl HintReceiver {
    pub fn new(link: ReplicaLink) -> Self {
        Self { link, warned: None }
    }

    /// The body of a message, if it is a batch and not a ping.
    pub fn body_of(frames: &[Vec<u8>]) -> Option<&[u8]> {
        match frames {
            [marker, body] if marker == wire::MARKER => Some(body),
            _ => None,
        }
    }

    /// Returns the answer, if one is wanted.
    pub fn receive(&mut self, sender: Option<IpAddr>, body: &[u8]) -> Option<Vec<u8>> {
        let (header, items) = self.read(sender, body).map_err(|x| self.reject(sender, &x)).ok()?;
        // A peer name may resolve to this replica too.
        let is_up_to_date = header.position.from == self.link.own || self.take(header, items);
        header.wants_answer.then(|| {
            let mut answer = Vec::new();
            let number = header.position.number;
            wire::write(
                &mut answer,
                &Acknowledgement { from: self.link.own, number, is_up_to_date },
            );
            answer
        })
    }

    fn read(
        &self,
        sender: Option<IpAddr>,
        body: &[u8],
    ) -> Result<(Header, Vec<BatchItem>), HintRefusal> {
        sender.filter(|ip| self.link.replicas.is_peer(*ip)).ok_or(HintRefusal::Stranger)?;
        Ok(wire::unpack(body)?)
    }

    /// Drains and responses mean the same in any order, so they count even after a gap.
    fn take(&self, header: Header, items: Vec<BatchItem>) -> bool {
        let mut hints = Vec::new();
        for item in items {
            match item {
                BatchItem::Hint(hint) => hints.push(hint),
                BatchItem::Drain(order) => self.link.fleet.hear_drain(order),
                BatchItem::Response(note) => self.link.upstream.stored_responses().hear(&note),
            }
        }
        self.link
            .placer
            .replicate(|x, scheduler, now| x.receive(header.position, hints, scheduler, now))
    }

    fn reject(&mut self, sender: Option<IpAddr>, refusal: &HintRefusal) {
        self.link.telemetry.metrics.rejected_hints.inc();
        if self.warned.is_none_or(|then| then.elapsed() >= REPEAT_WARNING_AFTER) {
            self.warned = Some(Instant::now());
            let sender =
                sender.map_or("an unknown sender".into(), |x| x.to_canonical().to_string());
            tracing::warn!("dropped hints from {sender}: {refusal}");
        }
    }
}
