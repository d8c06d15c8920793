//! A simulated instance's HTTP routes.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::{Request, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::{Value, json};

use super::generation::Generation;
use super::life::{EngineRun, Gauges, remember};
use super::replies::{Api, error};
use super::{ReceivedRequest, Spec, text, validation};

fn cache_config(spec: &Spec) -> String {
    let blocks = spec.kv_tokens / spec.block_size / spec.context_parallel * u64::from(spec.dp);
    let stated = match spec.minor {
        24.. => format!("kv_cache_size_tokens=\"{}\",", spec.kv_tokens),
        _ => String::new(),
    };
    let caches = if spec.caches_prefixes { "True" } else { "False" };
    let Spec { block_size, cache_dtype, .. } = spec;
    let labels = format!(
        "block_size=\"{block_size}\",cache_dtype=\"{cache_dtype}\",enable_prefix_caching=\"{caches}\",{stated}"
    );
    let mamba = if spec.has_mamba { "16" } else { "None" };
    format!(
        "vllm:cache_config_info{{{labels}mamba_block_size=\"{mamba}\",num_gpu_blocks=\"{blocks}\"}} 1.0\n"
    )
}

/// Python's Prometheus client leaves this out when there are several API servers.
fn start_time(life: &EngineRun) -> String {
    let line = format!("process_start_time_seconds {}.25\n", 1_700_000_000 + 100 * life.number);
    if life.spec.dp == 1 { line } else { String::new() }
}

/// The ranks share one prefix cache, and each shows an equal part of the tokens.
fn metrics(life: &EngineRun, node: u32) -> String {
    if !life.spec.keeps_stats {
        return String::new();
    }
    let for_others = life.deferred_for_others.load(Relaxed);
    let cache = life.prefix_cache.lock();
    let figures = |gauges: &Gauges| {
        let waiting = gauges.waiting.load(Relaxed);
        let unscheduled = waiting + gauges.tokenizing.load(Relaxed);
        let deferred = for_others + gauges.deferred.load(Relaxed);
        [
            ("num_requests_waiting{", waiting + for_others),
            ("num_requests_waiting_by_reason{reason=\"deferred\",", deferred),
            ("num_requests_running{", gauges.running.load(Relaxed).saturating_sub(unscheduled)),
            ("prefix_cache_queries_total{", cache.queries),
            ("prefix_cache_hits_total{", cache.hits),
        ]
    };
    let speculation = life.spec.speculates.then_some("vllm:spec_decode_num_drafts_total 0.0\n");
    let tokens = [
        ("generation_tokens_total{", life.generated.load(Relaxed)),
        ("prompt_tokens_total{", life.prompt_tokens.load(Relaxed)),
    ];
    let lines = |rank: u32| {
        let share = |(name, all)| (name, (all + u64::from(rank)) / u64::from(life.spec.dp));
        let figures = figures(&life.gauges[rank as usize]).into_iter().chain(tokens.map(share));
        figures.map(move |(name, n)| format!("vllm:{name}engine=\"{rank}\"}} {n}.0\n"))
    };
    life.spec.ranks_at(node).flat_map(lines).collect::<String>()
        + &cache_config(&life.spec)
        + speculation.unwrap_or_default()
        + &start_time(life)
        + &format!("http_requests_total {}.0\n", life.answered.load(Relaxed))
}

fn models(life: &EngineRun) -> Value {
    let spec = &life.spec;
    let card = |id: &String| match spec.models.contains(id) {
        true => {
            json!({"id": id, "object": "model", "owned_by": "vllm", "max_model_len": spec.max_model_len})
        }
        false => json!({"id": id, "object": "model", "owned_by": "vllm", "parent": spec.models[0]}),
    };
    json!({"object": "list", "data": life.models.lock().iter().map(card).collect::<Vec<_>>()})
}

fn is_authorized(life: &EngineRun, leg: &ReceivedRequest) -> bool {
    let presented = leg.headers.get("authorization").and_then(|value| value.to_str().ok());
    let guarded = leg.path.starts_with("/v1") || leg.path.starts_with("/inference");
    !guarded
        || life.spec.api_key.as_ref().is_none_or(|key| presented == Some(&format!("Bearer {key}")))
}

pub async fn answer(
    life: Arc<EngineRun>,
    node: u32,
    request: Request<Incoming>,
) -> io::Result<Response> {
    let (head, body) = request.into_parts();
    let raw = body.collect().await.map_err(io::Error::other)?.to_bytes();
    let body = serde_json::from_slice(&raw).unwrap_or_default();
    let header =
        head.headers.get("x-data-parallel-rank").and_then(|x| x.to_str().ok()?.parse().ok());
    let ranks = life.spec.ranks_at(node);
    let rank = header.map(|local: u32| ranks.start.saturating_add(local));
    let leg =
        ReceivedRequest { rank, path: head.uri.path().into(), headers: head.headers, raw, body };
    // The proxy's own probe of the template names no model.
    let is_probe =
        leg.path == "/tokenize" && leg.body["model"].is_null() && leg.body["messages"].is_array();
    if head.method == "POST" && !is_probe {
        remember(&life.legs, leg.clone());
    }
    let _ = life.stopped.subscribe().wait_for(|stopped| !stopped).await;
    if let Some(seconds) = leg.body["blocks_a_prefill_secs"].as_u64().filter(|_| life.spec.prefill)
    {
        life.stopped.send_replace(true);
        // A client that leaves does not stop a tokenizer.
        let life = life.clone();
        let _ = tokio::spawn(async move {
            tokio::time::sleep(std::time::Duration::from_secs(seconds)).await;
            life.stopped.send_replace(false);
        })
        .await;
    }
    if life.has_lost_nodes.load(Relaxed) && Api::at(&leg.path).is_some() {
        life.fabric.nodes().get(life.number).into_iter().for_each(|node| node.crashed = true);
    }
    if life.fabric.nodes().get(life.number).is_none() {
        return Ok(error(if leg.path == "/health" { 503 } else { 500 }, "EngineDeadError"));
    }
    life.answered.fetch_add((!matches!(&*leg.path, "/health" | "/metrics")).into(), Relaxed);
    life.health_probes.fetch_add((leg.path == "/health").into(), Relaxed);
    life.keys_seen.fetch_add(leg.headers.contains_key("authorization").into(), Relaxed);
    if !is_authorized(&life, &leg) {
        return Ok(error(401, "Unauthorized"));
    }
    if rank.is_some_and(|rank| !ranks.contains(&rank)) {
        return Ok(error(400, "data_parallel_rank is out of range."));
    }
    if let Some(api) = Api::at(&leg.path) {
        return Generation::new(life, api, leg).respond().await;
    }
    let spec = &life.spec;
    let json = |value: Value| Json(value).into_response();
    Ok(match leg.path.as_str() {
        "/health" | "/start_profile" | "/stop_profile" => StatusCode::OK.into_response(),
        "/reset_prefix_cache" => {
            life.prefix_cache.lock().clear();
            StatusCode::OK.into_response()
        }
        "/metrics" => metrics(&life, node).into_response(),
        "/kv_event_sources" if spec.minor >= 35 => {
            let source = |rank: u32| {
                (
                    rank.to_string(),
                    json!({"endpoint": format!("tcp://{}:5557", spec.pod_host(rank))}),
                )
            };
            json(ranks.filter(|_| spec.publishes_events).map(source).collect())
        }
        "/version" => {
            let mut reply = json!({"version": spec.reported_version.clone().unwrap_or(format!("0.{}.0", spec.minor))});
            if spec.rust_front_end {
                reply["rust_frontend_version"] = "0.1.0".into();
            }
            json(reply)
        }
        "/server_info" if spec.is_in_dev_mode => {
            let connector = json!({"kv_connector_extra_config": {"defer_timeout": spec.defer_timeout.as_secs_f64().to_string()}});
            let scheduler = json!({"max_num_seqs": spec.max_num_seqs});
            json(
                json!({"vllm_config": {"kv_transfer_config": connector, "scheduler_config": scheduler}}),
            )
        }
        "/tokenize" if leg.body["messages"].is_array() => {
            json(json!({"tokens": text::tokenize(&json!([spec.template, leg.body["messages"]]))}))
        }
        "/v1/models" => json(models(&life)),
        "/v1/load_lora_adapter" | "/v1/unload_lora_adapter" => {
            let name = leg.body["lora_name"].as_str().unwrap_or_default();
            let mut models = life.models.lock();
            models.retain(|model| model != name);
            models.extend((!leg.path.contains("unload")).then(|| name.to_owned()));
            "Success".into_response()
        }
        "/detokenize" => {
            let mut ids = text::ids_of(&leg.body["tokens"]);
            ids.retain(|id| *id < validation::VOCABULARY);
            json(json!({"prompt": text::detokenize(&ids)}))
        }
        path if path.ends_with("render") => {
            let api = path.strip_suffix("/render").and_then(Api::at);
            let rejection = api.and_then(|api| validation::rejection(spec, api, &leg.body));
            rejection.map_or_else(|| json(json!({"token_ids": [1]})), |reason| error(400, reason))
        }
        "/tokenize" => json(json!({"count": text::count_tokens(&leg.body["prompt"])})),
        path => {
            let id = path.strip_prefix("/v1/responses/");
            let stored = life
                .stored
                .lock()
                .iter()
                .find(|reply| id.is_some_and(|id| reply["id"] == id))
                .cloned();
            stored.map_or_else(|| error(404, "Not Found"), json)
        }
    })
}
