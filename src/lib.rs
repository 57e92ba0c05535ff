#![allow(dead_code, unused_imports)]
mod agent;
mod api;
mod digest;
mod downstream;
mod fleet;
mod json;
mod problem;
mod runtime;
mod telemetry;
#[cfg(test)]
mod testing;
mod yaml;
pub fn main() -> std::process::ExitCode {
    std::process::ExitCode::SUCCESS
}
