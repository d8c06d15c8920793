//! Has an engine count a stream's tokens when its client did not ask, and keeps that from the client.

use bytes::Bytes;
use memchr::memmem;

use super::route::Route;
use super::sse::{self, SseEvent};
use super::usage::mentions_tokens;
use crate::json::{Object, lax, literal};

const FINISH: &[u8] = b"\"finish_reason\":\"";

#[derive(Debug, Default)]
pub struct HiddenUsage {
    /// The chunk that finished a choice. vLLM moves its `system_fingerprint` to the usage that follows.
    held: Option<Bytes>,
}

impl HiddenUsage {
    /// The body that asks for usage. `None` if the answer will have it anyway, or the engine must see
    /// the client's own options to refuse them.
    pub fn ask(route: Route, body: &Object) -> Option<(Bytes, Self)> {
        let is_off = |options: Object| {
            options.get("include_usage").is_some_and(|x| lax::boolean(x) == Some(false))
        };
        let lacks_usage = matches!(route, Route::Completions | Route::Chat)
            && body.get("stream").and_then(lax::boolean) == Some(true)
            && (body.get("stream_options").is_none()
                || body
                    .child("stream_options")
                    .is_some_and(|x| x.members().next().is_none() || is_off(x)));
        let edit = [("stream_options", Some(literal(r#"{"include_usage":true}"#)))];
        lacks_usage.then(|| (body.edited(&edit), Self::default()))
    }

    /// A run of whole events, as the client would have had it.
    pub fn remove(&mut self, run: Bytes) -> Bytes {
        if self.held.is_none() && !mentions_tokens(&run) && memmem::find(&run, FINISH).is_none() {
            return run;
        }
        let chunk = |run: &Bytes, event: SseEvent| Object::parse(run.slice_ref(event.data()?)).ok();
        let mut out = Vec::with_capacity(run.len());
        for event in sse::events(&run) {
            let held = self.held.take().unwrap_or_default();
            let usage = chunk(&run, event)
                .filter(|x| x.get("choices") == Some(b"[]") && x.get("usage").is_some());
            let fingerprint = usage.as_ref().and_then(|usage| usage.shared("system_fingerprint"));
            match fingerprint.and_then(|x| {
                Some(chunk(&held, SseEvent(&held))?.edited(&[("system_fingerprint", Some(x))]))
            }) {
                Some(stamped) => out.extend(sse::data_event(&stamped)),
                None => out.extend(held),
            }
            match usage {
                Some(_) => {}
                None if memmem::find(event.0, FINISH).is_some() => {
                    self.held = Some(run.slice_ref(event.0))
                }
                None => out.extend(event.0),
            }
        }
        out.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usage_is_asked_for_only_where_the_answer_would_lack_it() {
        for (body, is_asked) in [
            (r#"{"stream":true}"#, true),
            (r#"{"stream":true,"stream_options":{}}"#, true),
            (r#"{"stream":true,"stream_options":{"include_usage":false}}"#, true),
            (r#"{"stream":true,"stream_options":{"include_usage":1}}"#, false),
            (r#"{"stream":true,"stream_options":7}"#, false),
            (r#"{"stream":false}"#, false),
        ] {
            let asked = HiddenUsage::ask(Route::Chat, &Object::parse(body.into()).unwrap());
            let wanted = r#"{"stream":true,"stream_options":{"include_usage":true}}"#;
            assert_eq!(asked.map(|x| x.0), is_asked.then(|| wanted.into()), "{body}");
        }
    }

    #[test]
    fn the_client_gets_the_stream_that_it_asked_for_however_it_is_cut() {
        let events = [
            "data: {\"choices\":[{\"finish_reason\":null}]}\n\n",
            "data: {\"choices\":[{\"finish_reason\":\"stop\"}]}\n\n",
            "data: {\"choices\":[],\"usage\":{\"completion_tokens\":2},\"system_fingerprint\":\"f\"}\n\n",
            "data: [DONE]\n\n",
        ];
        let stamped =
            "data: {\"choices\":[{\"finish_reason\":\"stop\"}],\"system_fingerprint\":\"f\"}\n\n";
        for size in 1..=events.len() {
            let mut hidden = HiddenUsage::default();
            let got: Vec<_> =
                events.chunks(size).map(|x| hidden.remove(x.concat().into())).collect();
            assert_eq!(got.concat(), [events[0], stamped, events[3]].concat().as_bytes(), "{size}");
        }
    }
}
