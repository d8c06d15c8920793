//! The machine against model engines, in model time and with no sockets.

mod deadlines;
mod engines;
mod orders;
mod run;
mod world;
