//! Runs the real binary against the simulator, on loopback. One module for each behaviour.

#[allow(dead_code, unused_imports)]
#[path = "../../src/sim/mod.rs"]
mod sim;
mod support;

mod access;
mod accounting;
mod adapters;
mod blocks;
mod capacity;
mod captures;
mod chaos;
mod command_line;
mod deadlines;
mod defaults;
mod engines;
mod fan_out;
mod keep_alives;
mod late_handoffs;
mod layers;
mod legs;
mod limits;
mod listed;
mod memory;
mod mistakes;
mod nodes;
mod operator;
mod pauses;
mod proofs;
mod recovery;
mod registration;
mod rejections;
mod reload;
mod replicas;
mod report;
mod resume;
mod retries;
mod routes;
mod routing;
mod shutdown;
mod state;
mod streams;
mod telemetry;
mod tenants;
mod topologies;
