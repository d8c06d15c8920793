//! Each name gives a policy that behaves like no other.

use serde_json::json;

use super::prefill_of;
use crate::support::*;

#[derive(Debug, PartialEq)]
struct Habits {
    takes_turns: bool,
    keeps_a_prefix: bool,
    keeps_a_session: bool,
    avoids_a_loaded_decode: bool,
}

/// The prefills of 30 requests. By chance, a run so long looks orderly once in 500 million times.
async fn prefills(fleet: &Fleet, prefix: &str, session: Option<&str>) -> Vec<usize> {
    let mut chosen = Vec::new();
    let mut prompt = prefix.to_owned();
    for _ in 0..30 {
        // A conversation grows by more than a block each turn, so that no prefix becomes hot.
        prompt = if prefix.is_empty() { fresh_prompt() } else { prompt + &" more".repeat(60) };
        let user = session.map_or_else(fresh_prompt, Into::into);
        let body = completion(json!({"prompt": prompt, "user": user}));
        chosen.push(prefill_of(fleet, "/v1/completions", &body).await);
    }
    chosen
}

/// Holds one long prompt on a decode, and tells whether 30 short ones all go to the other.
async fn avoids_a_loaded_decode(fleet: &Fleet) -> bool {
    let legs = || fleet.decodes.iter().map(|engine| engine.legs().len()).collect::<Vec<_>>();
    let before = legs();
    let total: usize = before.iter().sum();
    fleet.decodes.iter().for_each(|engine| engine.set_scheduling(false));
    let mut answers = vec![fleet.begin(&completion(json!({"prompt": "long ".repeat(20_000)})))];
    eventually("it reaches a decode", async || legs().iter().sum::<usize>() == total + 1).await;
    let loaded = usize::from(legs()[1] > before[1]);
    answers.extend((0..30).map(|_| fleet.begin(&completion(json!({})))));
    eventually("all reach a decode", async || legs().iter().sum::<usize>() == total + 31).await;
    let avoided = legs()[loaded] == before[loaded] + 1;
    fleet.decodes.iter().for_each(|engine| engine.set_scheduling(true));
    for answer in answers {
        assert_eq!(answer.await.unwrap().status, 200);
    }
    avoided
}

#[tokio::test]
async fn each_policy_has_habits_of_its_own() {
    for (policy, takes_turns, keeps_a_prefix, keeps_a_session, avoids_a_loaded_decode) in [
        ("cache_aware", true, true, false, true),
        ("round_robin", true, false, false, false),
        ("random", false, false, false, false),
        // Of two ranks it draws both, and a tie goes in turn.
        ("power_of_two", true, false, false, true),
        ("consistent_hash", false, false, true, false),
    ] {
        let fleet =
            Fleet::of(2, READ, &["--policy", policy, "--append-on-decode=never"], |_| ()).await;
        let stays = |chosen: Vec<usize>| chosen.iter().all(|prefill| *prefill == chosen[0]);
        let unrelated = prefills(&fleet, "", None).await;
        assert!(fleet.engines().all(|engine| !engine.legs().is_empty()), "{policy}");
        let habits = Habits {
            takes_turns: unrelated.windows(2).all(|run| run[0] != run[1]),
            keeps_a_prefix: stays(prefills(&fleet, &fresh_prompt(), None).await),
            keeps_a_session: stays(prefills(&fleet, "", Some("s1")).await),
            avoids_a_loaded_decode: self::avoids_a_loaded_decode(&fleet).await,
        };
        let expected =
            Habits { takes_turns, keeps_a_prefix, keeps_a_session, avoids_a_loaded_decode };
        assert_eq!(habits, expected, "{policy}");
    }
}

#[tokio::test]
async fn a_debug_log_explains_a_placement_term_by_term() {
    let fleet = Fleet::of(2, READ, &["--log-level=debug"], |_| ()).await;
    fleet.assert_completes(json!({})).await;
    fleet.logged("waited").await;
    let line = fleet.lines_with("waited").remove(0);
    assert_eq!(["recompute: ", "backlog: ", "LoadScore"].map(|x| line.matches(x).count()), [2; 3]);
}
