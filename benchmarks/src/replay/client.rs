//! An open-loop client: each request leaves at its time in the trace, whatever is outstanding.

use super::score::{Latency, spread, summary};
use super::{tokenizer::Tokenizer, trace};
use crate::Args;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Request, body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use std::{collections::BTreeMap, error::Error, net::Ipv4Addr};
use tokio::time::{Duration, Instant, sleep_until, timeout_at};
use tokio::{net::TcpStream, task::spawn_local};

/// When a token reached the client, and the model seconds the fleet says it took.
type Token = (Instant, f64);

pub async fn run(mut args: Args) -> Result<(), Box<dyn Error>> {
    let ports: String = args.required("--port");
    let ports = ports.split(',').map(str::parse).collect::<Result<Vec<u16>, _>>()?;
    let speed: f64 = args.required("--speed");
    let limit = Duration::from_secs_f64(args.or("--timeout", 120.0));
    let extra_tokens: usize = args.or("--extra-tokens", 0);
    let tokenizer = Tokenizer::new(&mut args);
    let requests = trace::read(&mut args)?;
    args.finish();
    let body = |request: &trace::Request| {
        let (prompt, tokens) = (&request.text, request.output_tokens + extra_tokens);
        json!({"model": "mock", "prompt": prompt, "max_tokens": tokens, "stream": true}).to_string()
    };
    let bodies: Vec<_> = requests.iter().map(body).collect();

    let (start, mut calls) = (Instant::now(), Vec::new());
    for (request, body) in requests.iter().zip(bodies) {
        let due = start + Duration::from_secs_f64(request.at / speed);
        sleep_until(due).await;
        let port = ports[calls.len() % ports.len()];
        calls.push((due, spawn_local(timeout_at(start + limit, call(port, body)))));
    }
    let (mut client, mut fleet, mut errors) = (Vec::new(), Vec::new(), BTreeMap::new());
    for (request, (due, call)) in requests.iter().zip(calls) {
        let problem = match call.await?.unwrap_or_else(|_| Err("timed out".into())) {
            Ok(tokens) if tokens.len() == request.output_tokens => {
                let (first, last) = (tokens[0], tokens[tokens.len() - 1]);
                let seen = |token: Token| (token.0 - due).as_secs_f64() * speed;
                client.push(Latency::new(seen(first), seen(last), tokens.len()));
                fleet.push(Latency::new(first.1, last.1, tokens.len()));
                continue;
            }
            Ok(_) => "wrong number of tokens".into(),
            Err(error) => error.to_string(),
        };
        *errors.entry(problem).or_insert(0) += 1;
    }
    let outside = client.iter().zip(&fleet).map(|(all, part)| (all.ttft - part.ttft) / speed * 1e3);
    let report = json!({
        "sent": requests.len(),
        "failed": requests.len() - client.len(),
        "errors": errors,
        "seconds": start.elapsed().as_secs_f64(),
        "client": summary(&client, requests.len()),
        "fleet": summary(&fleet, requests.len()),
        "outside_fleet_real_ms": spread(outside),
        "prompt_tokens": requests.iter().map(|one| tokenizer.count(one.prompt.tokens)).sum::<usize>(),
    });
    println!("{report}");
    Ok(())
}

async fn call(port: u16, body: String) -> Result<Vec<Token>, Box<dyn Error>> {
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
    stream.set_nodelay(true)?;
    let (mut connection, driver) = http1::handshake(TokioIo::new(stream)).await?;
    spawn_local(driver);
    let request = Request::post("/v1/completions")
        .header("host", format!("127.0.0.1:{port}"))
        .header("content-type", "application/json")
        .body(Full::new(Bytes::from(body)))?;
    let reply = connection.send_request(request).await?;
    if reply.status() != 200 {
        return Err(format!("status {}", reply.status()).into());
    }
    read_tokens(reply.into_body()).await
}

/// Token events, which must be followed by `[DONE]` and nothing else.
async fn read_tokens(mut body: Incoming) -> Result<Vec<Token>, Box<dyn Error>> {
    let (mut pending, mut tokens, mut done) = (Vec::new(), Vec::new(), false);
    while let Some(frame) = body.frame().await {
        pending.extend_from_slice(&frame?.into_data().unwrap_or_default());
        while let Some(end) = memchr::memmem::find(&pending, b"\n\n") {
            match pending[..end].strip_prefix(b"data: ").filter(|_| !done) {
                Some(b"[DONE]") => done = true,
                data => {
                    let event: Value = serde_json::from_slice(data.ok_or("unexpected event")?)?;
                    tokens.push((
                        Instant::now(),
                        event["fleet_s"].as_f64().ok_or("unexpected event")?,
                    ));
                }
            }
            pending.drain(..end + 2);
        }
    }
    if done && pending.is_empty() { Ok(tokens) } else { Err("no [DONE]".into()) }
}
