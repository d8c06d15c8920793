//! Reads the instances' lists of models afresh, since adapters come and go while an engine runs.

use std::time::{Duration, Instant};

use crate::app::App;
use crate::fleet::{Health, Member};

/// An instance that takes longer keeps its old list for now.
const PATIENCE: Duration = Duration::from_secs(2);
const CHECK_EVERY: Duration = Duration::from_millis(10);

/// Returns when every healthy instance has been asked since this call.
pub async fn refresh_models(app: &App) {
    let wanted = Instant::now();
    app.models_wanted.send_replace(wanted);
    let is_stale =
        |member: &Member| member.health == Health::Healthy && member.models_asked < wanted;
    while app.fleet().members().any(is_stale) && wanted.elapsed() < PATIENCE {
        tokio::time::sleep(CHECK_EVERY).await;
    }
}
