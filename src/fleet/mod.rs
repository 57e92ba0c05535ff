//! Fleet's conventions as pure functions: names, hashes, formats and versions.

pub mod config;
pub mod duration;
pub mod gojson;
pub mod goyaml;
pub mod hashes;
pub mod image;
pub mod keys;
pub mod names;
pub mod objectset;
pub mod quantity;
pub mod schemas;
pub mod tuning;
pub mod version;

#[cfg(test)]
pub mod vectors;
