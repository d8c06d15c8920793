//! Which instances a call that loads or unloads a LoRA adapter goes to.

use std::sync::Arc;

use bytes::Bytes;
use http::StatusCode;

use crate::error::ApiError;
use crate::fleet::Instance;
use crate::json::Object;

pub const LOAD: &str = "/v1/load_lora_adapter";
pub const UNLOAD: &str = "/v1/unload_lora_adapter";

fn base_model(instance: &Instance) -> Option<&str> {
    instance.model_names().next()
}

/// vLLM's body names no base model, so in a fleet with several the caller adds `model`.
pub fn targets(
    mut instances: Vec<Arc<Instance>>,
    route: &str,
    body: &Bytes,
) -> Result<Vec<Arc<Instance>>, ApiError> {
    let body = Object::parse(body.clone()).ok();
    let field = |key| body.as_ref().and_then(|body| body.decode::<String>(key));
    if let Some(model) = field("model") {
        instances.retain(|instance| instance.may_serve(&model));
        if instances.is_empty() {
            let message = "No healthy instance serves `model`. See /v1/models.";
            return Err(ApiError::new(StatusCode::NOT_FOUND, message).about("model"));
        }
    }
    let adapter = field("lora_name").unwrap_or_default();
    let holder = instances.iter().find(|instance| instance.has_adapter(&adapter)).cloned();
    match (route, holder) {
        (UNLOAD, Some(_)) => instances.retain(|instance| instance.may_serve(&adapter)),
        // No instance has it, and each will say so.
        (UNLOAD, None) => {}
        (_, holder) => {
            let base = holder.as_deref().and_then(base_model);
            instances.retain(|instance| base.is_none_or(|base| instance.may_serve(base)));
            let first = instances.iter().find_map(|instance| base_model(instance));
            if first.is_some_and(|first| instances.iter().any(|x| !x.may_serve(first)))
                && field("model").is_none()
            {
                let message = "The fleet has several models. Add the adapter's base as `model`.";
                return Err(ApiError::bad_request(message).about("model"));
            }
        }
    }
    Ok(instances)
}
