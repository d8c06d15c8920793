//! What a trial makes of a pair's answers, in each order.

use std::collections::VecDeque;

use http::StatusCode;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::*;
use crate::schedule::Finding;

#[derive(Clone, Copy)]
enum Step {
    Right,
    Wrong,
    Status(u16),
    NoReference,
    Timeout,
}

/// What each riddle meets, in turn.
struct Script {
    steps: Mutex<VecDeque<Step>>,
    current: Mutex<Step>,
}

fn text(text: &str) -> Result<Reply, AskError> {
    let events = format!("data: {}\n\n", json!({"choices": [{"text": text}]}));
    Ok(Reply { events: events.into(), handoff_ms: None })
}

fn status(code: u16) -> Result<Reply, AskError> {
    Err(AskError::Status { status: StatusCode::from_u16(code).unwrap(), message: String::new() })
}

impl Subject for Script {
    async fn ask(&self, way: Way, _request: &Value) -> Result<Reply, AskError> {
        let mut current = self.current.lock();
        if way == Way::Pair {
            *current = self.steps.lock().pop_front().expect("one riddle too many");
        }
        match (way, *current) {
            (Way::Pair, Step::Wrong) => text("wrong"),
            (Way::Pair, Step::Status(code)) => status(code),
            (Way::Pair, Step::Timeout) => Err(AskError::Unanswered(String::new())),
            (Way::PrefillAlone, Step::NoReference) => status(500),
            _ => text("right"),
        }
    }
}

#[tokio::test]
async fn each_run_of_answers_has_its_finding_and_its_cost() {
    use Step::*;
    let whole = Depth::Whole { long_tokens: 1000 };
    let cases: &[(Depth, &[Step], Finding)] = &[
        (whole, &[Right, Right], Finding::Sound),
        (whole, &[Wrong, Right, Right, Right], Finding::Sound),
        (whole, &[Wrong, Right, Wrong], Finding::WrongText),
        (whole, &[Right, Wrong, Wrong], Finding::WrongText),
        (whole, &[Status(500), Wrong], Finding::Failed),
        (whole, &[Status(500), Right, Right, Right], Finding::Sound),
        (whole, &[Right, Status(400), Wrong, Wrong], Finding::WrongText),
        (whole, &[Right, Status(400), Status(400)], Finding::Sound),
        (whole, &[Status(401)], Finding::Inconclusive),
        (whole, &[Status(503), Status(503)], Finding::Inconclusive),
        (whole, &[Wrong, NoReference], Finding::Inconclusive),
        (whole, &[Timeout, Wrong], Finding::Inconclusive),
        (Depth::Whole { long_tokens: 0 }, &[Right], Finding::Sound),
        (Depth::Short, &[Status(504)], Finding::Failed),
        (Depth::Short, &[Wrong, Wrong], Finding::WrongText),
        (Depth::Completes, &[Wrong], Finding::Sound),
    ];
    for (index, &(depth, steps, expected)) in cases.iter().enumerate() {
        let steps = Mutex::new(steps.iter().copied().collect());
        let subject = &Script { steps, current: Mutex::new(Right) };
        let trial = Trial { subject, model: None, context: None, tolerance: TOLERANCE, depth };
        let finding = trial.run().await.map_or_else(|failed| failed.finding(), |_| Finding::Sound);
        assert_eq!((finding, subject.steps.lock().len()), (expected, 0), "case {index}");
    }
}
