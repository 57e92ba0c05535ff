//! What must hold of each parser, whatever it is given. Property tests and `fuzz/` both check it.

mod from_servers;
mod from_users;
#[cfg(test)]
mod tests;

pub use from_servers::*;
pub use from_users::*;
