//! Requests, and their answers as a client sees them.

use http::HeaderMap;
use reqwest::{RequestBuilder, Response};
use serde_json::{Value, json};

use super::Proxy;
use crate::sim::text;

pub fn fresh_prompt() -> String {
    format!("prompt {}", uuid::Uuid::new_v4())
}

pub fn merged(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

/// A request for four tokens with a fresh prompt, and then `more`.
pub fn completion(more: Value) -> Value {
    merged(json!({"model": "demo", "prompt": fresh_prompt(), "max_tokens": 4}), more)
}

/// One plain instance's answer to a completion request.
pub fn expected(request: &Value) -> String {
    text::expected(&request["prompt"], 0, request["max_tokens"].as_u64().unwrap_or(16))
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
    pub aborted: bool,
}

impl Answer {
    pub async fn to(request: RequestBuilder) -> Self {
        Self::read(request.send().await.unwrap()).await
    }

    pub async fn read(mut reply: Response) -> Self {
        let mut body = Vec::new();
        let aborted = loop {
            match reply.chunk().await {
                Ok(Some(chunk)) => body.extend_from_slice(&chunk),
                Ok(None) => break false,
                Err(error) if error.is_timeout() => panic!("the reply hangs"),
                Err(_) => break true,
            }
        };
        let (status, headers) = (reply.status().as_u16(), reply.headers().clone());
        Self { status, headers, body: String::from_utf8(body).unwrap(), aborted }
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    pub fn message(&self) -> String {
        self.json()["error"]["message"]
            .as_str()
            .unwrap_or_else(|| panic!("no error: {self:?}"))
            .into()
    }

    pub fn served_by(&self) -> &str {
        self.headers["x-moriio-proxy-served-by"].to_str().unwrap()
    }

    /// The reply, or each of its events.
    pub fn chunks(&self) -> Vec<Value> {
        if self.body.starts_with('{') {
            return vec![self.json()];
        }
        let data = self.body.lines().filter_map(|line| line.strip_prefix("data: "));
        data.filter(|data| *data != "[DONE]")
            .map(|data| serde_json::from_str(data).unwrap())
            .collect()
    }

    pub fn text_of(&self, index: usize) -> String {
        let places = [
            "/text",
            "/message/content",
            "/delta/content",
            "/delta/text",
            "/delta",
            "/content/0/text",
            "/output/0/content/0/text",
        ];
        let text = |holder: &Value| {
            places.iter().find_map(|place| holder.pointer(place)?.as_str()).map(str::to_owned)
        };
        let of_chunk = |chunk: &Value| match chunk["choices"].as_array() {
            Some(choices) => choices.iter().find(|choice| choice["index"] == index).and_then(text),
            None => text(chunk),
        };
        self.chunks().iter().filter_map(of_chunk).collect()
    }

    pub fn text(&self) -> String {
        assert!(self.status == 200 && !self.aborted, "{self:?}");
        self.text_of(0)
    }
}

impl Proxy {
    pub fn request(&self, path: &str, body: &Value) -> RequestBuilder {
        self.client.post(self.url(path)).body(body.to_string())
    }

    pub async fn post(&self, path: &str, body: &Value) -> Answer {
        Answer::to(self.request(path, body)).await
    }

    pub async fn get(&self, path: &str) -> Answer {
        Answer::to(self.client.get(self.url(path))).await
    }

    pub async fn complete(&self, body: &Value) -> Answer {
        self.post("/v1/completions", body).await
    }

    /// Runs a completion in the background. Aborting the task disconnects its client.
    pub fn begin(&self, body: &Value) -> tokio::task::JoinHandle<Answer> {
        tokio::spawn(Answer::to(self.request("/v1/completions", body)))
    }

    pub async fn assert_completes(&self, more: Value) {
        let request = completion(more);
        assert_eq!(self.complete(&request).await.text(), expected(&request));
    }

    pub async fn workers(&self) -> Value {
        self.get("/workers").await.json()
    }

    pub async fn problems(&self) -> String {
        self.workers().await["problems"].to_string()
    }

    /// The value of the series that `/metrics` names so, without the common prefix.
    pub async fn metric(&self, series: &str) -> Option<f64> {
        let (text, name) = (self.get("/metrics").await.body, format!("moriio_proxy_{series} "));
        text.lines().find_map(|line| line.strip_prefix(&name)?.parse().ok())
    }

    /// The sum of all series whose names start so.
    pub async fn total(&self, prefix: &str) -> f64 {
        let (text, name) = (self.get("/metrics").await.body, format!("moriio_proxy_{prefix}"));
        let lines = text.lines().filter(|line| line.starts_with(&name));
        lines.map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap()).sum()
    }
}
