//! Hears pings, probes the instances that they name, and keeps the fleet up to date.

mod gate;
mod intake;
mod models;
mod monitor;
mod probe;
mod rejections;
mod relay;
mod resolve;
mod socket;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

pub use models::refresh_models;
pub use rejections::Rejections;
pub use resolve::lookup;
pub use socket::{Delivery, dealer};

use crate::app::App;

/// Binds the discovery port and returns its address. The tasks run on the current runtime.
pub fn start(app: &Arc<App>, zmq: &zmq::Context, address: SocketAddr) -> io::Result<SocketAddr> {
    let (bound, messages) = socket::listen(zmq, address, &app.rules)?;
    let intake = intake::Intake::new(
        app.clone(),
        probe::Prober::new(&app.config)?,
        relay::Relay::start(app, zmq),
    );
    tokio::spawn(intake.run(messages));
    Ok(bound)
}
