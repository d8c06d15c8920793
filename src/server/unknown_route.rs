//! The 404 of a path that is no route, which most often comes from a wrong base URL.

use http::StatusCode;

use crate::error::ApiError;

const LONGEST_SHOWN: usize = 128;

/// The longest route that `path` ends in, whatever `/v1` and slashes it has too many or too few.
fn meant<'a>(path: &str, routes: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    fn words(path: &str) -> Vec<&str> {
        path.split('/').filter(|word| !word.is_empty() && *word != "v1").collect()
    }
    let given = words(path);
    routes.filter(|route| given.ends_with(&words(route))).max_by_key(|route| words(route).len())
}

pub fn error<'a>(path: &str, routes: impl Iterator<Item = &'a str>) -> ApiError {
    let path: String = path.chars().take(LONGEST_SHOWN).collect();
    let advice = match meant(&path, routes) {
        Some(route) if route.starts_with("/v1/messages") => {
            format!(
                "Did you mean {route}? An Anthropic client's base URL ends at the port, with no /v1."
            )
        }
        Some(route) if route.starts_with("/v1/") => {
            format!("Did you mean {route}? An OpenAI client's base URL ends in one /v1.")
        }
        Some(route) => format!("Did you mean {route}?"),
        None if matches!(path.trim_matches('/'), "" | "v1") => {
            "Its API is vLLM's, as at /v1/chat/completions, and /ui shows the fleet.".into()
        }
        None => "It forwards only routes that are safe on a disaggregated fleet.".into(),
    };
    ApiError::new(StatusCode::NOT_FOUND, format!("The proxy does not serve {path}. {advice}"))
}
