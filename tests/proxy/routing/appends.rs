//! Returning turns that a decode serves alone, and the requests that must still get a pair.

use std::time::Duration;

use serde_json::{Value, json};

use crate::sim::{Fault, Spec, text};
use crate::support::*;

const ROUTES: [&str; 5] = [
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/inference/v1/generate",
];

/// Every reply takes a step, so that two legs are clearly slower than one.
fn slow(spec: &mut Spec) {
    spec.step = Duration::from_millis(20);
}

struct Conversation {
    path: &'static str,
    said: Vec<String>,
    stream: bool,
}

impl Conversation {
    fn new(path: &'static str, stream: bool) -> Self {
        Self { path, said: vec![fresh_prompt().repeat(500)], stream }
    }

    fn prompt(&self) -> Value {
        match self.path {
            "/v1/completions" => self.said.concat().into(),
            "/inference/v1/generate" => self.said.concat().bytes().collect(),
            _ => self.said.iter().map(|x| json!({"role": "user", "content": x})).collect(),
        }
    }

    /// Takes a turn, checks its text, and returns the shape that served it.
    async fn turn(&mut self, fleet: &Fleet) -> String {
        self.said.push(fresh_prompt());
        let prompt = self.prompt();
        let body = match self.path {
            "/v1/completions" => json!({"prompt": prompt, "max_tokens": 2}),
            "/v1/responses" => json!({"input": prompt, "max_output_tokens": 2}),
            "/inference/v1/generate" => {
                json!({"token_ids": prompt, "sampling_params": {"max_tokens": 2}})
            }
            _ => json!({"messages": prompt, "max_tokens": 2}),
        };
        let options = self.stream.then(|| json!({"include_usage": true}));
        let usage = json!({"stream": self.stream, "stream_options": options});
        let answer = fleet.post(self.path, &merged(body, usage)).await;
        assert_eq!(answer.text(), text::expected(&prompt, 0, 2), "{}", self.path);
        answer.served_by().into()
    }
}

async fn placements(fleet: &Fleet, shape: &str, reason: &str) -> f64 {
    fleet.total(&format!(r#"placements_total{{shape="{shape}",reason="{reason}"}}"#)).await
}

#[tokio::test]
async fn a_returning_turn_skips_prefill_on_every_route() {
    for (read, path) in MODES.into_iter().flat_map(|read| ROUTES.map(|path| (read, path))) {
        let fleet = Fleet::of(2, read, &["--access-log"], slow).await;
        // The stream comes last, as a decode's costs are learnt from it, and a busy machine skews them.
        for stream in [false, true] {
            let mut conversation = Conversation::new(path, stream);
            assert_eq!(conversation.turn(&fleet).await, "pair");
            assert_eq!(conversation.turn(&fleet).await, "decode", "{path} {stream}");
        }
        assert_eq!(fleet.prefills.iter().map(|x| x.legs().len()).sum::<usize>(), 2);
        assert_eq!(placements(&fleet, "decode", "returning_turn").await, 2.0);
        assert_eq!(placements(&fleet, "pair", "new_prompt").await, 2.0);
        assert_eq!(fleet.logged("returning_turn").await["served_by"], "decode");
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn a_turn_stays_with_its_decode_and_gets_a_pair_where_it_may_not_be_appended() {
    type Edit = fn(&mut Spec);
    let cases: [(bool, &[&str], Edit); 4] = [
        (READ, &["--append-on-decode", "never"], |_| ()),
        (READ, &[], |spec| spec.minor = 32),
        (WRITE, &[], |spec| spec.minor = 31),
        (READ, &[], |spec| spec.caches_prefixes = spec.prefill),
    ];
    for (read, args, edit) in cases {
        let fleet = Fleet::of(2, read, args, edit).await;
        let mut conversation = Conversation::new("/v1/chat/completions", true);
        for _ in 0..4 {
            assert_eq!(conversation.turn(&fleet).await, "pair");
            // A client can see a stream end before its load is gone, which could move the next turn.
            fleet.assert_drained().await;
        }
        let legs: Vec<_> = fleet.decodes.iter().map(|decode| decode.legs().len()).collect();
        assert!(legs.contains(&4), "{legs:?} after {} retries", fleet.total("retries").await);
        assert!(placements(&fleet, "pair", "append_off").await >= 3.0);
    }
}

#[tokio::test]
async fn what_evaluations_and_benchmarks_send_gets_a_pair() {
    let fleet = Fleet::pair(READ).await;
    let mut rng = fastrand::Rng::with_seed(1);
    let mut words =
        |bytes| std::iter::repeat_with(|| rng.alphabetic()).take(bytes).collect::<String>();
    let mut prompts = Vec::new();
    for few_shot_bytes in [5000, 40_000] {
        let few_shot = words(few_shot_bytes);
        prompts.extend((0..40).map(|n| format!("{few_shot}{}", words(20 + n * 397 % 900))));
    }
    prompts.extend(vec![words(30_000); 3]);
    let short = words(3000);
    prompts.extend((1..=10).map(|turns| short[..300 * turns].to_owned()));
    for prompt in prompts {
        let answer = fleet.complete(&completion(json!({"prompt": prompt}))).await;
        assert_eq!(answer.served_by(), "pair", "{} bytes", prompt.len());
    }
    // Two runs of a random benchmark with one seed, and turns that are cut to their last tokens.
    for setting in [json!({"ignore_eos": true}), json!({"truncate_prompt_tokens": 2000})] {
        let text = words(30_000);
        for prompt in [&text[..24_000], &text] {
            let request = merged(completion(json!({"prompt": prompt})), setting.clone());
            assert_eq!(fleet.complete(&request).await.served_by(), "pair", "{setting}");
        }
    }
    let scoring = completion(json!({"echo": true, "logprobs": 1, "max_tokens": 1}));
    assert_eq!(fleet.complete(&scoring).await.served_by(), "prefill");
}

#[tokio::test]
async fn an_append_that_is_slow_or_fails_is_served_by_a_pair() {
    for fault in [Fault::Stall(Duration::from_secs(600)), Fault::Status(500), Fault::Reset] {
        let fleet = Fleet::of(1, READ, &[], slow).await;
        let mut conversation = Conversation::new("/v1/completions", true);
        conversation.turn(&fleet).await;
        fleet.decodes[0].inject(fault);
        assert_eq!(conversation.turn(&fleet).await, "pair", "{fault:?}");
        assert_eq!(placements(&fleet, "pair", "retry").await, 1.0);
        fleet.assert_clean().await;
    }
}

#[tokio::test]
async fn a_session_header_keeps_unrelated_prompts_on_one_decode() {
    let fleet = Fleet::of(3, READ, &[], |_| ()).await;
    for header in ["X-Session-ID", "X-Claude-Code-Session-Id", "session-id"] {
        let session = fresh_prompt();
        for _ in 0..3 {
            let request = fleet.request("/v1/completions", &completion(json!({})));
            Answer::to(request.header(header, &session)).await.text();
        }
        assert!(fleet.decodes.iter().all(|decode| decode.legs().len() % 3 == 0), "{header}");
    }
}

#[tokio::test]
async fn a_session_header_tells_apart_short_tasks_that_follow_one_system_prompt() {
    let fleet = Fleet::of(2, READ, &[], slow).await;
    let system = fresh_prompt().repeat(500);
    let mut prompts = [(); 4].map(|()| system.clone());
    for shape in ["pair", "decode"] {
        for (session, prompt) in prompts.iter_mut().enumerate() {
            *prompt += &fresh_prompt()[..12];
            let request = fleet.request("/v1/completions", &completion(json!({"prompt": prompt})));
            assert_eq!(
                Answer::to(request.header("X-Session-ID", session)).await.served_by(),
                shape
            );
        }
    }
}

#[tokio::test]
async fn a_mamba_decode_is_given_no_turn_before_its_counters_show_hits() {
    let fleet = Fleet::of(1, READ, &[], |spec| {
        slow(spec);
        spec.has_mamba = true;
    })
    .await;
    let mut conversation = Conversation::new("/v1/chat/completions", true);
    for _ in 0..2 {
        conversation.turn(&fleet).await;
    }
    assert_eq!(placements(&fleet, "decode", "returning_turn").await, 0.0);
    eventually("a turn is appended", async || {
        conversation.turn(&fleet).await;
        placements(&fleet, "decode", "returning_turn").await > 0.0
    })
    .await;
}
