//! The built operator against real API servers. One binary, so that the tests share control planes.

mod adoption;
mod at_scale;
mod bad_input;
mod bundles;
mod changes;
mod chart;
mod commands;
mod costs;
mod healing;
mod holds;
mod import;
mod local;
mod monitoring;
mod moves;
mod policies;
mod process;
mod registration;
mod reliability;
mod rollouts;
mod support;
mod tokens;
