//! Reads request bodies, within the limits on size, time and total memory.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use bytes::Bytes;
use http::StatusCode;
use http::header::EXPECT;
use http_body::Body as _;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout, timeout_at};

use crate::config::{Settings, Tenant};
use crate::error::ApiError;
use crate::openai::{isolate, parse_body};
use crate::upstream::{BufferBudget, Reservation};

/// An upload earns a second for each of these, so a large one can be slow and a trickle cannot.
const BYTES_PER_EXTRA_SECOND: usize = 64 << 10;
/// A declared length is only a claim, so room is made for it once this share of it has come.
const DECLARED_BYTES_PER_RECEIVED: usize = 1024;
/// A larger body is worked on off the serving thread, whose streams would stall.
const LARGEST_INLINE_BODY: usize = 4 << 20;
const SLOW_AFTER: Duration = Duration::from_secs(1);
const DISCARD_TIME: Duration = Duration::from_secs(10);

/// Closing a socket with unread data resets it, and a client that is still sending would lose
/// the error that it is about to be given.
fn read_and_drop(mut body: Body) {
    if !body.is_end_stream() {
        tokio::spawn(timeout(DISCARD_TIME, async move {
            while let Some(Ok(_)) = body.frame().await {}
        }));
    }
}

pub fn discard(request: Request) {
    if !request.headers().contains_key(EXPECT) {
        read_and_drop(request.into_body());
    }
}

pub async fn read(
    settings: &Settings,
    buffers: &Arc<BufferBudget>,
    mut body: Body,
) -> Result<(Bytes, Reservation), ApiError> {
    let result = collect(settings, buffers, &mut body).await;
    if result.as_ref().is_err_and(|error| error.status != StatusCode::REQUEST_TIMEOUT) {
        read_and_drop(body);
    }
    result
}

/// Runs `work` on a body of this size where it holds up no stream.
pub async fn process<T: Send + 'static>(
    size: usize,
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    if size <= LARGEST_INLINE_BODY {
        return work();
    }
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|_| ApiError::unavailable("The proxy is stopping."))?
}

/// What takes the place of a tenant's body.
pub async fn for_tenant(
    settings: &Settings,
    tenant: Option<&Arc<Tenant>>,
    path: &'static str,
    (body, mut reservation): (Bytes, Reservation),
) -> Result<(Bytes, Reservation), ApiError> {
    let Some(tenant) = tenant.filter(|_| !body.is_empty()).cloned() else {
        return Ok((body, reservation));
    };
    let (size, depth) = (body.len(), settings.max_json_depth.into());
    let work = move || isolate(path, &parse_body(body, depth)?, &tenant.settings.name);
    let body = process(size, work).await?;
    reservation.grow(body.len().saturating_sub(size))?;
    Ok((body, reservation))
}

async fn collect(
    settings: &Settings,
    buffers: &Arc<BufferBudget>,
    body: &mut Body,
) -> Result<(Bytes, Reservation), ApiError> {
    let most = settings.max_payload_size.get();
    let patience = settings.client_timeout_secs.0;
    let too_large = || {
        ApiError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("The body is over max_payload_size, which is {most} bytes."),
        )
    };
    let too_slow = |_| {
        ApiError::new(
            StatusCode::REQUEST_TIMEOUT,
            "The body did not arrive within client_timeout_secs.",
        )
    };
    let declared = usize::try_from(body.size_hint().lower())
        .ok()
        .filter(|x| *x <= most)
        .ok_or_else(too_large)?;
    let mut reservation = buffers.reserve();
    let began = Instant::now();
    let mut whole = Vec::new();
    let mut slow = buffers.slow_upload();
    loop {
        let earned = Duration::from_secs((whole.len() / BYTES_PER_EXTRA_SECOND) as u64);
        let deadline = (began + earned).min(Instant::now()) + patience;
        // An upload that stalls sends nothing to wake this loop, so it wakes once by itself.
        let is_slow = began.elapsed() >= SLOW_AFTER;
        if is_slow {
            slow.grow_to(whole.len())?;
        }
        let wake = if is_slow { deadline } else { deadline.min(began + SLOW_AFTER) };
        let frame = match timeout_at(wake, body.frame()).await {
            Err(_) if wake < deadline => continue,
            frame => frame.map_err(too_slow)?,
        };
        let Some(frame) = frame else {
            return Ok((whole.into(), reservation));
        };
        let frame = frame.map_err(|_| ApiError::bad_request("The body was cut short."))?;
        let chunk = frame.into_data().unwrap_or_default();
        if whole.len() + chunk.len() > most {
            return Err(too_large());
        }
        reservation.grow(chunk.len())?;
        if whole.is_empty() && declared > 0 && chunk.len() == declared {
            return Ok((chunk, reservation));
        }
        // Growing by doubling would leave a copy of each smaller size behind.
        if (whole.len() + chunk.len()).saturating_mul(DECLARED_BYTES_PER_RECEIVED) >= declared {
            let no_memory = |_| ApiError::overloaded("The proxy is out of memory. Retry later.");
            whole.try_reserve_exact(declared.saturating_sub(whole.len())).map_err(no_memory)?;
        }
        whole.extend_from_slice(&chunk);
    }
}
