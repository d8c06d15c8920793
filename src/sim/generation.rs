//! One generating request inside a simulated engine.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::detokenizer::Detokenizer;
use super::life::{EngineRun, remember};
use super::replies::{Api, Extras, ReplyShell, error, error_body};
use super::text::TokenSampler;
use super::transfer::SimTransfer;
use super::{Fault, ReceivedRequest, text, validation};

pub struct Generation {
    life: Arc<EngineRun>,
    leg: ReceivedRequest,
    envelope: ReplyShell,
    fault: Option<Fault>,
    transfer: Option<SimTransfer>,
    kv: Option<u64>,
    /// Taken by the first chunk.
    prompt_ids: Option<Vec<u64>>,
    sampler: Option<TokenSampler>,
    detokenizer: Detokenizer,
    text_offset: usize,
    sent: u64,
}

/// Adds one to a counter while it lives.
struct Counted<'a>(&'a std::sync::atomic::AtomicU64);

impl<'a> Counted<'a> {
    fn new(counter: &'a std::sync::atomic::AtomicU64) -> Self {
        counter.fetch_add(1, Relaxed);
        Self(counter)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        self.life.gauges_for(&self.leg).running.fetch_sub(1, Relaxed);
    }
}

impl Generation {
    pub fn new(life: Arc<EngineRun>, api: Api, leg: ReceivedRequest) -> Self {
        let fault = life.faults.lock().pop_front();
        let aborted_after = match fault {
            Some(Fault::AbortAfter(tokens)) => Some(tokens),
            _ => None,
        };
        let prefixes_id = api == Api::Responses && life.spec.rust_front_end;
        let ids = api.prompt_ids(&leg.body, life.spec.minor >= 27 && !life.spec.rust_front_end);
        let later_prompts: u64 =
            api.prompts(&leg.body).iter().skip(1).map(text::count_tokens).sum();
        let envelope = ReplyShell {
            api,
            id: format!("{}{}", if prefixes_id { "resp_" } else { "" }, api.reply_id(&leg)),
            model: leg.body["model"].as_str().unwrap_or(&life.spec.models[0]).into(),
            prompt_tokens: ids.len() as u64 + later_prompts,
            cached_tokens: 0,
            tokens: aborted_after.unwrap_or(api.limit(&leg.body)),
            aborted: aborted_after.is_some(),
            minor: life.spec.minor,
            created: 1_700_000_000 + life.number as u64,
            stop: None,
        };
        life.gauges_for(&leg).running.fetch_add(1, Relaxed);
        Self {
            detokenizer: Detokenizer::new(&ids, api.sampling(&leg.body)),
            prompt_ids: Some(ids),
            sampler: None,
            text_offset: 0,
            life,
            leg,
            envelope,
            fault,
            transfer: None,
            kv: None,
            sent: 0,
        }
    }

    fn sampling(&self) -> &Value {
        self.envelope.api.sampling(&self.leg.body)
    }

    fn rejection(&self) -> Option<Response> {
        let spec = &self.life.spec;
        let body = &self.leg.body;
        let envelope = &self.envelope;
        let previous = body["previous_response_id"].as_str();
        if !self.life.models.lock().contains(&envelope.model) {
            return Some(error(404, &format!("The model `{}` does not exist.", envelope.model)));
        }
        if previous.is_some_and(|id| !self.life.stored.lock().iter().any(|x| x["id"] == id)) {
            return Some(error(404, "Response with that id not found."));
        }
        let poison = memchr::memmem::find(&self.leg.raw, b"<poison>").map(|_| "a poison request");
        if let Some(reason) = validation::crash(spec, envelope.api, body).or(poison) {
            self.life.fabric.nodes().crash(self.life.number, reason.into());
            return Some(error(500, "EngineDeadError"));
        }
        validation::rejection(spec, envelope.api, body).map(|reason| error(400, reason))
    }

    pub async fn respond(mut self) -> io::Result<Response> {
        match self.fault {
            Some(Fault::Status(code)) => return Ok(error(code, "An injected fault.")),
            Some(Fault::Reset) => return Err(io::ErrorKind::ConnectionReset.into()),
            _ => {}
        }
        self.transfer =
            SimTransfer::of(&self.life, self.envelope.api, &self.leg, &self.envelope.id);
        if let Some(rejection) = self.rejection() {
            return Ok(rejection);
        }
        if self.leg.body["stream"] == true {
            return Ok(self.stream());
        }
        let mut echo = Value::Null;
        if let Err(reason) = self.obtain_kv().await {
            return Ok(error(500, reason));
        }
        while self.sent < self.envelope.tokens {
            self.next_token().await;
        }
        let answer = self.detokenizer.take(true);
        let by_length = self.ends_by_length() && !self.envelope.aborted;
        if let (Some(transfer), Some(kv)) = (&mut self.transfer, self.kv) {
            echo = transfer.finish(kv, by_length, self.envelope.cached_tokens, self.fault);
        }
        if let Some(Fault::LateReply(delay)) = self.fault {
            tokio::time::sleep(delay).await;
        }
        let mut reply = self.envelope.whole(&answer, echo);
        if self.envelope.api == Api::Chat && self.leg.body["return_token_ids"] == true {
            reply["prompt_token_ids"] = self.prompt_ids.take().into();
        }
        if self.life.spec.reply_padding > 0 {
            reply["padding"] = "x".repeat(self.life.spec.reply_padding).into();
        }
        if self.envelope.api == Api::Responses && self.leg.body["store"] != false {
            remember(&self.life.stored, reply.clone());
        }
        Ok(Json(reply).into_response())
    }

    /// A prompt with `<eos>` in it makes the model stop at once, unless that is disarmed.
    fn ends_by_length(&self) -> bool {
        let sampling = self.sampling();
        let disarmed = sampling["min_tokens"].as_u64() >= Some(1)
            || (sampling["ignore_eos"] == true && sampling["stop_token_ids"].is_null());
        disarmed || memchr::memmem::find(&self.leg.raw, b"<eos>").is_none()
    }

    async fn obtain_kv(&mut self) -> Result<(), &'static str> {
        let life = self.life.clone();
        if let Some(Fault::Tokenize(time)) = self.fault {
            let _tokenizing = Counted::new(&life.gauges_for(&self.leg).tokenizing);
            tokio::time::sleep(time).await;
        }
        let spec = &life.spec;
        let _waiting = Counted::new(&life.gauges_for(&self.leg).waiting);
        if let Some(Fault::Stall(time)) = self.fault {
            tokio::time::sleep(time).await;
        }
        let _ = life.open.subscribe().wait_for(|open| *open).await;
        if memchr::memmem::find(&self.leg.raw, b"<hang>").is_some() {
            life.hung.send_replace(true);
        }
        let _ = life.hung.subscribe().wait_for(|hung| !hung).await;
        if matches!(self.fault, Some(Fault::ErrorEvent | Fault::BareErrorEvent)) {
            self.transfer.iter_mut().for_each(SimTransfer::fail_in_engine);
            return Err("An injected engine error.");
        }
        let prompts = self.envelope.api.prompts(&self.leg.body);
        let ids = self.prompt_ids.as_deref().unwrap_or_default();
        let own = text::kv_of(ids);
        // A decode caches transferred blocks as it does those that it computes.
        let cached = prompts.first().filter(|_| spec.caches_prefixes);
        self.envelope.cached_tokens = cached
            .map_or(0, |x| life.prefix_cache.lock().admit(x, self.leg.body["cache_salt"].as_str()));
        let kv = match (&mut self.transfer, spec.prefill, spec.read) {
            (Some(transfer), false, _) => {
                let told =
                    self.leg.body["kv_transfer_params"]["remote_prefill_cached_tokens"].as_u64();
                self.envelope.cached_tokens = told
                    .filter(|_| spec.minor >= 31)
                    .unwrap_or(self.envelope.prompt_tokens.saturating_sub(1));
                let deferred = Counted::new(&life.gauges_for(&self.leg).deferred);
                let kv = transfer.collect().await?;
                drop(deferred);
                if !spec.read && spec.minor <= 31 && self.envelope.prompt_tokens == 1 {
                    // With its one token to compute again, it asks for a second transfer.
                    std::future::pending::<()>().await;
                }
                let has_own_ids =
                    !self.leg.body["kv_transfer_params"]["prompt_token_ids"].is_null();
                if has_own_ids && kv != own { text::GARBAGE } else { kv }
            }
            (None, false, true) if spec.minor <= 32 => text::GARBAGE,
            (None, false, false) if spec.minor <= 31 => std::future::pending().await,
            (None, true, false) if spec.minor <= 27 => {
                life.fabric.nodes().crash(life.number, "a plain request to a WRITE prefill".into());
                return Err("EngineDeadError");
            }
            _ => own,
        };
        let seed = self.sampling()["seed"].as_i64().unwrap_or(0);
        self.sampler = Some(TokenSampler::new(kv, ids, seed, spec.splits_characters));
        self.kv = Some(kv);
        Ok(())
    }

    async fn next_token(&mut self) -> u64 {
        if !self.life.spec.step.is_zero() {
            tokio::time::sleep(self.life.spec.step).await;
        }
        let _ = self.life.hung.subscribe().wait_for(|hung| !hung).await;
        self.life.generated.fetch_add(1, Relaxed);
        // vLLM counts a whole prompt, cached or handed over, with its first token.
        if self.sent == 0 {
            self.life.prompt_tokens.fetch_add(self.envelope.prompt_tokens, Relaxed);
        }
        self.sent += 1;
        let id = self.life.spec.noise.id(self.sampler.as_mut().map_or(0, TokenSampler::next_id));
        self.detokenizer.push(id);
        if let Some(stop) = self.detokenizer.stop.take() {
            self.envelope.stop = Some(stop);
            self.envelope.tokens = self.sent;
            self.envelope.aborted = false;
        }
        id
    }

    /// `ids` is `None` for a chat's opening.
    fn extras(&mut self, ids: Option<Vec<u64>>) -> Extras {
        let body = &self.leg.body;
        let wants_ids = body["return_token_ids"] == true;
        let mut logprobs = Value::Null;
        if self.envelope.api == Api::Completions && body["logprobs"].is_u64() {
            let tokens: Vec<_> = ids.iter().flatten().map(|id| text::detokenize(&[*id])).collect();
            let mut offsets = Vec::new();
            for token in &tokens {
                offsets.push(self.text_offset);
                self.text_offset += token.chars().count();
            }
            let each: Vec<_> = tokens.iter().map(|_| self.life.spec.noise.logprob()).collect();
            logprobs = json!({"tokens": tokens, "token_logprobs": each, "text_offset": offsets});
        }
        Extras {
            prompt_ids: self.prompt_ids.take().filter(|_| wants_ids),
            ids: ids.filter(|_| wants_ids),
            logprobs,
            tokens: (body["stream_options"]["continuous_usage_stats"] == true).then_some(self.sent),
        }
    }

    async fn next_chunk(&mut self) -> String {
        let mut ids = vec![self.next_token().await];
        let interval = self.leg.body["stream_interval"].as_u64().unwrap_or(1);
        while (ids.len() as u64) < interval && self.sent < self.envelope.tokens {
            ids.push(self.next_token().await);
        }
        let last = self.sent == self.envelope.tokens && !self.envelope.aborted;
        let text = self.detokenizer.take(last);
        let extras = self.extras(Some(ids));
        self.envelope.token(&text, last, extras)
    }

    /// The next bytes of the stream, and whether more follow.
    async fn next_event(&mut self) -> (io::Result<String>, bool) {
        if self.kv.is_none() {
            if let Err(reason) = self.obtain_kv().await {
                let events = match self.fault {
                    Some(Fault::BareErrorEvent) => "event: error\ndata: \"boom\"\n\n".into(),
                    _ => format!("data: {}\n\ndata: [DONE]\n\n", error_body(500, reason)),
                };
                return (Ok(events), false);
            }
            let is_chat = self.envelope.api == Api::Chat;
            let extras = if is_chat { self.extras(None) } else { Extras::default() };
            if let Some(opening) = self.envelope.opening(extras) {
                return (Ok(opening), true);
            }
        }
        match self.fault {
            Some(Fault::SilentAfter(tokens)) if tokens == self.sent => std::future::pending().await,
            Some(Fault::EndAfter(tokens)) if tokens == self.sent => (Ok(String::new()), false),
            Some(Fault::RejectAfter(tokens)) if tokens == self.sent => (
                Ok(format!("data: {}\n\ndata: [DONE]\n\n", error_body(400, "An injected fault."))),
                false,
            ),
            Some(Fault::CutAfter(tokens)) if tokens == self.sent => {
                // Lets the server write what it has.
                tokio::task::yield_now().await;
                (Err(io::ErrorKind::ConnectionReset.into()), false)
            }
            _ if self.sent == self.envelope.tokens => (
                Ok(self.envelope.ending(self.leg.body["stream_options"]["include_usage"] == true)),
                false,
            ),
            _ => (Ok(self.next_chunk().await), true),
        }
    }

    fn stream(mut self) -> Response {
        self.transfer.iter_mut().for_each(SimTransfer::leave_handler);
        let preamble = stream::iter(self.envelope.preamble().map(Ok));
        let keep_alive = self.life.spec.keep_alive.unwrap_or(Duration::MAX);
        let events = stream::unfold(Some(self), async |generation| {
            let mut generation = generation?;
            let (bytes, more) = generation.next_event().await;
            Some((bytes, more.then_some(generation)))
        });
        let events = stream::unfold(events.boxed(), move |mut events| async move {
            let next = tokio::time::timeout(keep_alive, events.next()).await;
            Some((next.unwrap_or_else(|_| Some(Ok(": keep-alive\n\n".into())))?, events))
        });
        (
            [("content-type", "text/event-stream; charset=utf-8")],
            Body::from_stream(preamble.chain(events)),
        )
            .into_response()
    }
}
