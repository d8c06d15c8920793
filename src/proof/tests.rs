//! What a trial makes of a pair's answers: in each order, and through noise.

use std::collections::{BTreeMap, VecDeque};

use futures_util::FutureExt;
use http::StatusCode;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::*;
use crate::health::Finding;
use crate::sim::{Noise, text};

#[derive(Clone, Copy)]
enum Step {
    Right,
    Wrong,
    Status(u16),
    NoReference(u16),
    Timeout,
}

/// What each riddle meets, in turn.
struct Script {
    steps: Mutex<VecDeque<Step>>,
    current: Mutex<Step>,
}

fn stream(tokens: impl IntoIterator<Item = (String, f64)>) -> Result<TrialReply, AskError> {
    let event = |(text, logprob): (String, f64)| {
        let logprobs = format!(r#"{{"tokens":["{text}"],"token_logprobs":[{logprob}]}}"#);
        format!("data: {{\"choices\":[{{\"text\":\"{text}\",\"logprobs\":{logprobs}}}]}}\n\n")
    };
    Ok(TrialReply {
        events: tokens.into_iter().map(event).collect::<String>().into(),
        handoff_ms: None,
    })
}

fn status(code: u16) -> Result<TrialReply, AskError> {
    Err(AskError::Status { status: StatusCode::from_u16(code).unwrap(), message: String::new() })
}

impl TrialPair for Script {
    async fn ask(&self, way: Way, _request: &Value) -> Result<TrialReply, AskError> {
        let mut current = self.current.lock();
        if way == Way::Pair {
            *current = self.steps.lock().pop_front().expect("one riddle too many");
        }
        match (way, *current) {
            (Way::Pair, Step::Wrong) => stream([("wrong".into(), 0.0)]),
            (Way::Pair, Step::Status(code)) | (Way::PrefillAlone, Step::NoReference(code)) => {
                status(code)
            }
            (Way::Pair, Step::Timeout) => Err(AskError::Unanswered(String::new())),
            _ => stream([("right".into(), 0.0)]),
        }
    }
}

fn finding_of(subject: &impl TrialPair, long_tokens: u64) -> Finding {
    let trial =
        Trial { subject, model: None, context: None, tolerance: TOLERANCE, is_retrial: false };
    verdict(&trial.long(long_tokens).now_or_never().unwrap(), long_tokens).finding
}

#[test]
fn each_run_of_answers_has_its_finding_and_its_cost() {
    use Step::*;
    let cases: &[(u64, &[Step], Finding)] = &[
        (0, &[Right], Finding::Sound),
        (0, &[Wrong, Right, Right], Finding::Sound),
        (0, &[Wrong; 5], Finding::WrongText),
        (0, &[Wrong, Right, Wrong, Wrong, Wrong, Wrong, Wrong], Finding::WrongText),
        (0, &[Status(500), Status(500)], Finding::Failed),
        (0, &[Status(500), Right], Finding::Sound),
        (1000, &[Status(400), Status(400), Wrong, Wrong, Wrong, Wrong, Wrong], Finding::WrongText),
        (0, &[Status(400), Right], Finding::Sound),
        (200, &[Status(400), Status(400), Right], Finding::Sound),
        (0, &[Status(429); 2], Finding::Inconclusive),
        (200, &[Status(400); 4], Finding::Refused),
        (0, &[Status(401); 2], Finding::Refused),
        (0, &[Status(503), Status(503)], Finding::Inconclusive),
        (0, &[NoReference(503); 2], Finding::Inconclusive),
        (0, &[NoReference(500); 2], Finding::Inconclusive),
        (0, &[NoReference(400); 3], Finding::Unclear),
        (0, &[Timeout, Wrong, Timeout], Finding::Inconclusive),
    ];
    for (index, &(tokens, steps, expected)) in cases.iter().enumerate() {
        let steps = Mutex::new(steps.iter().copied().collect());
        let script = Script { steps, current: Mutex::new(Right) };
        let finding = finding_of(&script, tokens);
        assert_eq!((finding, script.steps.lock().len()), (expected, 0), "case {index}");
    }
}

#[test]
fn an_engine_that_gives_no_logprobs_is_judged_by_its_text() {
    struct NoLogprobs(u16, Step);
    impl TrialPair for NoLogprobs {
        async fn ask(&self, way: Way, request: &Value) -> Result<TrialReply, AskError> {
            match (request["logprobs"].is_null(), way, self.1) {
                (false, ..) => status(self.0),
                (true, Way::Pair, Step::Wrong) => stream([("wrong".into(), 0.0)]),
                _ => stream([("right".into(), 0.0)]),
            }
        }
    }
    for (code, tokens) in [(400, 0), (500, 0), (400, 1000), (500, 1000)] {
        assert_eq!(finding_of(&NoLogprobs(code, Step::Right), tokens), Finding::Sound);
        assert_eq!(finding_of(&NoLogprobs(code, Step::Wrong), tokens), Finding::WrongText);
    }
}

#[test]
fn a_verdict_has_the_length_that_was_asked_for_and_fills_only_a_context_that_cut_it() {
    for (asked, context, fills) in [
        (193, None, false),
        (220, Some(4096), false),
        (220, Some(256), true),
        (17_000, Some(8192), true),
    ] {
        let subject =
            &Script { steps: Mutex::new([Step::Right].into()), current: Mutex::new(Step::Right) };
        let trial =
            Trial { subject, model: None, context, tolerance: TOLERANCE, is_retrial: false };
        let verdict = verdict(&trial.long(asked).now_or_never().unwrap(), asked);
        assert_eq!((verdict.tokens, verdict.fills_context), (asked, fills));
    }
}

#[test]
fn a_pair_that_is_out_stays_so_for_one_wrong_answer_and_is_back_after_three_right_ones() {
    use Step::*;
    for (steps, passes) in
        [(&[Wrong][..], false), (&[Right, Right, Wrong], false), (&[Right; 3], true)]
    {
        let script = Script {
            steps: Mutex::new(steps.iter().copied().collect()),
            current: Mutex::new(Right),
        };
        let trial = Trial {
            subject: &script,
            model: None,
            context: None,
            tolerance: TOLERANCE,
            is_retrial: true,
        };
        assert_eq!(
            (trial.short().now_or_never().unwrap().is_ok(), script.steps.lock().len()),
            (passes, 0)
        );
    }
}

/// A model with the simulator's noise.
#[derive(Debug, Clone, Copy)]
struct Noisy {
    noise: Noise,
    knows_passwords: bool,
    /// Added to each of the pair's logprobs, as a decode with other kernels would.
    bias: f64,
    is_corrupt: bool,
}

impl TrialPair for Noisy {
    async fn ask(&self, way: Way, request: &Value) -> Result<TrialReply, AskError> {
        let prompt = request["prompt"].as_str().unwrap();
        let password = prompt.split([':', '.']).nth(2).unwrap();
        let answer = match (way == Way::Pair && self.is_corrupt, self.knows_passwords) {
            (true, _) => text::expected(&json!("stale blocks"), 0, 4),
            (false, true) => password.into(),
            (false, false) => text::expected(&json!(password), 0, 4),
        };
        let bias = if way == Way::Pair { self.bias } else { 0.0 };
        stream(answer.split_whitespace().map(|word| {
            let text = match self.noise.id(0) {
                0 => format!(" {word}"),
                other => format!(" {other}"),
            };
            (text, self.noise.logprob() - bias)
        }))
    }
}

fn findings(is_corrupt: bool, noises: &[(f64, f64, f64)], each: usize) -> BTreeMap<String, usize> {
    fastrand::seed(20);
    let mut counts = BTreeMap::new();
    for (&(jitter, flips, bias), knows_passwords) in
        noises.iter().flat_map(|x| [(x, true), (x, false)])
    {
        let model = Noisy { noise: Noise { jitter, flips }, knows_passwords, bias, is_corrupt };
        for _ in 0..each {
            *counts.entry(format!("{:?}", finding_of(&model, 0))).or_default() += 1;
        }
    }
    counts
}

/// One run in nine that is odd is the worst case, which 0.03 flips a token come to.
#[test]
fn noise_raises_no_false_alarm_in_ten_thousand_checks() {
    let noises =
        [(0.3, 0.0, 0.6), (2.0, 0.0, 0.0), (0.3, 0.03, 0.0), (1.0, 0.08, 0.3), (3.0, 0.3, 0.0)];
    let counts = findings(false, &noises, 1000);
    assert_eq!(counts["Sound"] + counts["Unclear"], 10_000, "{counts:?}");
}

#[test]
fn corruption_is_caught_through_noise() {
    let counts =
        findings(true, &[(0.0, 0.0, 0.0), (0.3, 0.0, 0.6), (2.0, 0.0, 0.0), (0.3, 0.03, 0.0)], 50);
    assert_eq!(counts, [("WrongText".into(), 400)].into());
}
