//! `demo`: the proxy with a simulated fleet, which registers over real ZMQ.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::process::ExitCode;
use std::time::Duration;

use http::Method;
use serde_json::{Value, json};

use super::error::DemoError;
use super::remote::{ProxyClient, successful};
use super::serve::Proxy;
use super::{CommandResult, demo_traffic, print};
use crate::sim::{Engine, Fabric, ReceivedRequest, Spec, text};

const PROMPT: &str = "Name some things in a forest:";
const TOKENS: u64 = 8;
const REGISTRATION_TIME: Duration = Duration::from_secs(20);

#[derive(Debug, clap::Args)]
pub struct DemoOptions {
    /// Exit after checking the answer
    #[arg(long)]
    once: bool,
    /// The simulated fleet's transfer mode
    #[arg(long, default_value = "read", value_parser = ["read", "write"], ignore_case = true)]
    mode: String,
    /// For how long a few simulated users send requests
    #[arg(long, value_name = "SECS", default_value_t = 3600)]
    traffic_secs: u32,
}

fn reachable(bound: SocketAddr) -> SocketAddr {
    let loopback: IpAddr =
        if bound.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    SocketAddr::new(if bound.ip().is_unspecified() { loopback } else { bound.ip() }, bound.port())
}

fn start_fleet(proxy: &Proxy, read: bool) -> Result<Vec<Engine>, DemoError> {
    let fabric = Fabric::default();
    let start = |prefill| {
        let dp = if prefill { 1 } else { 2 };
        let step = Duration::from_millis(if prefill { 40 } else { 15 });
        let spec = Spec { tp: 2, dp, step, ..Spec::new(prefill, read) };
        Engine::start(&fabric, spec, reachable(proxy.discovery))
    };
    let started: Result<_, _> = [true, true, false, false].into_iter().map(start).collect();
    started.map_err(DemoError::Fleet)
}

async fn wait_for(proxy: &Proxy, engines: usize) -> Result<(), DemoError> {
    let serving = async {
        while proxy.server.fleet.read(|fleet| fleet.members().filter(|x| x.is_serving()).count())
            < engines
        {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(REGISTRATION_TIME, serving)
        .await
        .map_err(|_elapsed| DemoError::NotRegistered)
}

async fn ask(client: &ProxyClient, request: &Value) -> Result<Value, DemoError> {
    let reply = client.send(client.request(Method::POST, "/v1/completions").json(request)).await?;
    successful(reply).await?.json().await.map_err(DemoError::UnreadableReply)
}

pub async fn run(proxy: Proxy, options: DemoOptions) -> CommandResult {
    if proxy.server.config.get().settings.tls_cert.is_some() {
        return Err(DemoError::Tls.into());
    }
    let engines = start_fleet(&proxy, options.mode.eq_ignore_ascii_case("read"))?;
    wait_for(&proxy, engines.len()).await?;
    let url = format!("http://{}", reachable(proxy.http));
    let request = json!({"model": "demo", "prompt": PROMPT, "max_tokens": TOKENS});
    let client = ProxyClient::new(&url, proxy.server.config.get().api_key.as_ref(), None)?;
    let reply = ask(&client, &request).await?;

    print(&format!("\nThe client sent:\n  {request}"));
    for engine in &engines {
        let role = if engine.spec().prefill { "Prefill" } else { "Decode" };
        // The rest are the proxy's own checks.
        for ReceivedRequest { body, .. } in
            engine.legs().iter().filter(|leg| leg.body["prompt"] == PROMPT)
        {
            print(&format!("\n{role} {} got:\n  {body}", engine.address));
        }
    }
    print(&format!("\nThe client got:\n  {reply}"));
    let expected = text::expected(&PROMPT.into(), 0, TOKENS);
    if reply["choices"][0]["text"] != expected {
        return Err(DemoError::WrongAnswer { expected }.into());
    }
    print("\nThat is what one plain instance says, so the KV got from prefill to decode.");
    if !options.once {
        print(&format!(
            "\nStill serving, until Ctrl-C. Open {url}/ui, or try:\n  curl {url}/v1/completions -d '{request}'"
        ));
        let server = proxy.server.clone();
        let traffic = demo_traffic::send_for(
            client,
            Duration::from_secs(options.traffic_secs.into()),
            move || server.stopping.get().is_some(),
        );
        tokio::spawn(traffic);
        proxy.serve().await;
    }
    Ok(ExitCode::SUCCESS)
}
