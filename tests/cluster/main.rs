//! The built operator against real API servers. One binary, so that the tests share control planes.

mod adoption;
mod bad_input;
mod bundles;
mod changes;
mod import;
mod local;
mod process;
mod registration;
mod support;
mod tokens;
